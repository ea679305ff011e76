#include "pipeline/files/dry_runs.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "pipeline/files/figures.hpp"
#include "pipeline/files/mindformers.hpp"

namespace shardwright::pipeline {
namespace {

bool is_nested(const Data& value) { return value.is_list() && std::ranges::any_of(value.as_list(), &Data::is_list); }

/// A value has an entry for each run if it nests, or is a list of one true, false or 0 for each. Else all share it.
const Data& of_run(const Data& value, std::size_t run, std::size_t runs) {
  const auto is_switch = [](const Data& entry) { return entry.is_bool() || entry == Data(0); };
  if (!is_nested(value)) {
    const bool has_switches = value.is_list() && std::ranges::all_of(value.as_list(), is_switch);
    return has_switches && value.as_list().size() == runs ? value.as_list()[run] : value;
  }
  if (value.as_list().size() == runs) return value.as_list()[run];
  throw Error(fmt::format("expected a list for each of {}", plural(static_cast<std::int64_t>(runs), "run")),
              {.where = value.origin(), .cause = "`stage_id` has that many"});
}

std::vector<KindCounts> stages_of_run(const Data& file, std::size_t run, std::size_t runs, const Warn& warn) {
  const Data& pipeline = file.at("pipeline_config");
  const std::int64_t stages = count_from(pipeline.at("pipeline_num"), 1);
  const std::int64_t layers = count_from(pipeline.at("num_layer"), 1);
  if (stages < 3 || stages > max_stages) {
    throw Error(fmt::format("cannot calibrate from runs of {}", plural(stages, "stage")),
                {.where = pipeline["pipeline_num"].origin(),
                 .cause = "only stages with neither the head nor the tail tell a layer's size",
                 .works = fmt::format("from 3 to {} stages", max_stages)});
  }
  Data keys{{"offset", of_run(pipeline.at("offset"), run, runs)}};
  for (const char* key : {"recompute", "select_recompute", "select_comm_recompute"})
    keys.set(key, of_run(file["recompute_config"][key], run, runs));
  std::vector<KindCounts> counts = mindformers::counts_from(keys, layers, stages, 1);
  std::int64_t placed = 0;
  for (const KindCounts& stage : counts) placed += total(stage);
  if (placed != layers) warn(fmt::format("the offsets of run {} place {} of {} layers", run + 1, placed, layers));
  return counts;
}

}  // namespace

DryRuns read_dry_runs(const Data& file, const Warn& warn) {
  const Data& usage = file.at("memory_usage");
  const Data& ids = usage.at("body_memories").at("stage_id");
  const Data& peaks = usage["body_memories"].at("memories");
  const std::size_t runs = is_nested(ids) ? ids.as_list().size() : 1;
  DryRuns readings;
  for (std::size_t run = 0; run < runs; ++run) {
    const std::vector<KindCounts> stages = stages_of_run(file, run, runs, warn);
    const auto reading = [&](std::int64_t stage, const Data& peak) {
      return PeakReading{stages[stage], std::ssize(stages) - stage, figure_from(peak)};
    };
    const Data::List& own_ids = (is_nested(ids) ? ids.as_list()[run] : ids).as_list();
    const Data& own_peaks = of_run(peaks, run, runs);
    if (own_peaks.as_list().size() != own_ids.size()) {
      throw Error(fmt::format("expected a peak for each of {}", plural(std::ssize(own_ids), "stage")),
                  {.where = own_peaks.origin()});
    }
    for (std::size_t i = 0; i < own_ids.size(); ++i) {
      const std::int64_t stage = whole_from(own_ids[i]);
      if (stage < 1 || stage + 1 >= std::ssize(stages)) {
        throw Error(fmt::format("stage {} is no inner stage", stage),
                    {.where = own_ids[i].origin(), .works = fmt::format("1 to {}", stages.size() - 2)});
      }
      readings.inner.push_back(reading(stage, own_peaks.as_list()[i]));
    }
    readings.first = reading(0, usage.at("head_memory"));
    readings.last = reading(std::ssize(stages) - 1, usage.at("tail_memory"));
  }
  return readings;
}

Data layer_file_from(const LayerSizes& sizes, const Data& file) {
  if (!file.has("time_config")) {
    throw Error("`time_config` is missing, and a layer file needs times",
                {.where = file.origin(), .works = "time_config: {head: 1, body: 10, tail: 3}, in forward time"});
  }
  const auto entry = [&](const char* name, const char* type, std::int64_t layers, double parameter_mb) {
    return Data{{"name", name},
                {"type", type},
                {"nb_layer", layers},
                {"time", figure_from(file["time_config"].at(name))},
                {"memory_parameter", parameter_mb}};
  };
  const Data& pipeline = file["pipeline_config"];
  Data body = entry("body", "BODY", whole_from(pipeline["num_layer"]), sizes.parameter_mb);
  for (const auto& [kind, size] : sizes.activation_mb) body.set(activation_key(kind), size);
  return {
      {"layers_description",
       Data::List{entry("head", "HEAD", 1, sizes.head_mb), body, entry("tail", "TAIL", 1, sizes.tail_mb)}},
      {"run", {{"stages", whole_from(pipeline["pipeline_num"])}, {"constant_memory", sizes.constant_mb.value_or(0)}}}};
}

}  // namespace shardwright::pipeline
