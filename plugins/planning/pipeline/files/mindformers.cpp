#include "pipeline/files/mindformers.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "pipeline/files/figures.hpp"
#include "pipeline/files/plan_file.hpp"

namespace shardwright::pipeline::mindformers {
namespace {

using Counts = std::vector<std::int64_t>;

constexpr std::array recompute_keys{"recompute", "select_recompute", "select_comm_recompute"};

bool is_flat(const Data& value) { return value.is_list() && std::ranges::none_of(value.as_list(), &Data::is_list); }

Data repeated(const Data& value, std::int64_t times) {
  Data list = Data::List(times, value);
  list.set_origin(value.origin());
  return list;
}

/// As MindFormers broadcasts it: a number to every cell, a flat list to every chunk.
Counts sizes_from(const Data& offset, std::int64_t baseline, std::int64_t stages, std::int64_t chunks) {
  const Data row = offset.is_list() ? offset : repeated(offset, stages);
  Counts sizes;
  for (const Counts& shifts : grid_from(is_flat(row) ? repeated(row, chunks) : row, chunks, stages, -baseline)) {
    for (const std::int64_t shift : shifts) sizes.push_back(baseline + shift);
  }
  return sizes;
}

/// How many of `available` layers one entry names.
std::int64_t layers_named(const Data& entry, std::int64_t available) {
  if (entry.is_null()) return 0;
  if (entry.is_bool()) return entry.as_bool() ? available : 0;
  if (!entry.is_number()) {
    throw Error("recomputation is given in a form that has no known cost",
                {.where = entry.origin(),
                 .cause = "the layer file prices whole kinds, not operators picked by name",
                 .works = "true, false, or counts of layers"});
  }
  if (const std::int64_t count = count_from(entry, 0); count <= available) return count;
  throw Error(fmt::format("cannot recompute {} of {}", entry.json(), plural(available, "layer")),
              {.where = entry.origin(), .works = fmt::format("up to {}, or true for all", available)});
}

const Data::List& list_of(const Data& value, std::size_t size, std::string_view noun) {
  if (value.as_list().size() == size) return value.as_list();
  throw Error(fmt::format("expected an entry for each of {}, found {}", plural(static_cast<std::int64_t>(size), noun),
                          value.as_list().size()),
              {.where = value.origin()});
}

/// A flat list has a total for each stage, which MindFormers deals over the stage's chunks in turn.
Counts dealt_over_chunks(const Data& totals, const Counts& sizes, std::size_t stages) {
  Counts counts(sizes.size());
  for (std::size_t s = 0; s < stages; ++s) {
    std::int64_t available = 0;
    for (std::size_t k = s; k < sizes.size(); k += stages) available += sizes[k];
    std::int64_t left = layers_named(list_of(totals, stages, "stage")[s], available);
    for (std::size_t k = s; left > 0; k = (k + stages) % sizes.size()) {
      if (counts[k] == sizes[k]) continue;
      ++counts[k];
      --left;
    }
  }
  return counts;
}

Counts recomputed_from(const Data& value, const Counts& sizes, std::size_t stages) {
  if (value.is_list() && value.as_list().empty()) return Counts(sizes.size());
  if (is_flat(value)) {
    for (const Data& entry : value.as_list()) layers_named(entry, max_layers);
    return dealt_over_chunks(value, sizes, stages);
  }
  if (value.is_number() && value.as_real() != 0) {
    throw Error(fmt::format("{} alone does not say which layers to recompute", value.json()),
                {.where = value.origin(), .works = "true, false, 0, or a count for each stage"});
  }
  Counts counts;
  for (std::size_t k = 0; k < sizes.size(); ++k) {
    const Data& row = value.is_list() ? list_of(value, sizes.size() / stages, "chunk")[k / stages] : value;
    counts.push_back(layers_named(row.is_list() ? list_of(row, stages, "stage")[k % stages] : row, sizes[k]));
  }
  return counts;
}

Data gathered(const Data& offset, const Data& recompute_config) {
  Data keys{{"offset", offset}};
  for (const char* key : recompute_keys) keys.set(key, recompute_config[key]);
  return keys;
}

/// The first of these that is given.
const Data& either(const Data& a, const Data& b) { return a.is_null() ? b : a; }

Entry training_entry(const Data& file) {
  const Data& model = file["model"]["model_config"];
  const Data& parallel = file["parallel_config"];
  Data no_offset = 0;
  no_offset.set_origin(model.origin());
  return {"",
          gathered(either(model["offset"], no_offset), file["recompute_config"]),
          {{"stages", parallel["pipeline_stage"]},
           {"interleave", model["pp_interleave_num"]},
           {"micro_batches", parallel["micro_batch_num"]},
           {"layers", either(model["num_layers"], model["num_hidden_layers"])}}};
}

Entry plain_entry(const std::string& name, const Data& table) {
  return {name,
          gathered(table.at("offset"), either(table["recompute_config"], table)),
          {{"interleave", either(table["interleave_num"], table["pp_interleave_num"])}}};
}

bool holds_keys(const Data& table) {
  const auto has = [&](const char* key) { return table.has(key); };
  return table.is_table() && (has("offset") || std::ranges::any_of(recompute_keys, has));
}

}  // namespace

std::vector<KindCounts> counts_from(const Data& keys, std::int64_t layers, std::int64_t stages, std::int64_t chunks) {
  const Counts sizes = sizes_from(keys.at("offset"), layers / (stages * chunks), stages, chunks);
  if (std::ranges::max(sizes) > max_layers)
    throw Error(fmt::format("a cell cannot hold more than {} layers", max_layers), {.where = keys["offset"].origin()});
  const Counts whole = recomputed_from(keys["recompute"], sizes, stages);
  const Counts selected = recomputed_from(keys["select_recompute"], sizes, stages);
  const Counts gathered_again = recomputed_from(keys["select_comm_recompute"], sizes, stages);
  std::vector<KindCounts> cells(sizes.size());
  for (std::size_t k = 0; k < sizes.size(); ++k) {
    for (std::int64_t layer = 0; layer < sizes[k]; ++layer) {
      using enum Recompute;
      const bool has_comm = layer < gathered_again[k];
      ++cells[k][layer < whole[k]      ? full
                 : layer < selected[k] ? (has_comm ? both : Recompute::select)
                 : has_comm            ? comm
                                       : none];
    }
  }
  return cells;
}

StagePlan plan_from_keys(const Data& keys, const Problem& problem, const PipelineShape& shape) {
  std::vector<CellKinds> cells;
  std::int64_t placed = 0;
  for (const KindCounts& counts : counts_from(keys, problem.layers(), shape.stages, shape.chunks)) {
    CellKinds& kinds = cells.emplace_back();
    for (const Recompute kind : recompute_kinds) kinds.insert(kinds.begin(), counts[kind], kind);
    placed += total(counts);
  }
  if (placed == problem.layers()) return plan_from(problem, cells);
  throw Error(fmt::format("the offsets place {} of {}", placed, plural(problem.layers(), "layer")),
              {.where = keys["offset"].origin(),
               .works = fmt::format("offsets that add up to {}", problem.layers() % std::ssize(cells))});
}

std::vector<Entry> entries_in(const Data& file) {
  if (file.is_table() && file["model"].is_table() && file["model"].has("model_config")) return {training_entry(file)};
  if (holds_keys(file) || (file.is_table() && file.has("recompute_config"))) return {plain_entry("", file)};
  std::vector<Entry> entries;
  for (const auto& [name, value] : file.is_table() ? file.as_table() : Data::Table{}) {
    if (holds_keys(value)) entries.push_back(plain_entry(name, value));
  }
  if (!entries.empty()) return entries;
  throw Error("the file holds no plan",
              {.where = file.origin(),
               .works = "`offset` with the recompute keys, a MindFormers training config, or a plan's `layers`"});
}

}  // namespace shardwright::pipeline::mindformers
