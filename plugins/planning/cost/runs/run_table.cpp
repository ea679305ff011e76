#include "cost/runs/run_table.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/expression.hpp>
#include <shardwright/limits.hpp>
#include <shardwright/text.hpp>
#include <shardwright/toml.hpp>

#include "cost/search.hpp"
#include "cost/shipped.hpp"

namespace shardwright::cost {
namespace {

bool is_switched_on(const Data& cell) {
  const std::string word = lower(cell.as_text());
  if (contains(std::array{"1", "1.0", "1,0", "true", "yes", "y"}, word)) return true;
  if (contains(std::array{"0", "0.0", "0,0", "false", "no", "n"}, word)) return false;
  throw Error(fmt::format("`{}` is neither on nor off", cell.as_text()), {.where = cell.origin(), .works = "0 or 1"});
}

/// Such as "Total", "Grand total:" or "Mean (H100)".
bool is_summary_label(const std::string& cell) {
  std::string text = lower(cell);
  std::erase_if(text, [](char c) { return c == ':' || c == '.' || c == '*'; });
  return std::ranges::any_of(split(text, ' '), [](const std::string& word) {
    return contains(std::array{"total", "totals", "subtotal", "sum", "mean", "average", "avg", "median", "min", "max",
                               "minimum", "maximum", "overall"},
                    word);
  });
}

/// Recomputes only as many of each cell's first blocks as it takes to fit.
void recompute_less(Run& run) {
  const ParallelConfig layout = run.placed.layout;
  Cells cells = run.estimator->usual_cells(layout, run.training);
  Estimate estimate;
  for (std::int64_t spared = std::ranges::max(sizes_of(cells)) - 1; spared > 0; --spared) {
    for (pipeline::CellKinds& cell : cells) {
      if (spared < std::ssize(cell)) cell[spared] = Recompute::none;
    }
    const Case lighter = run.estimator->case_with(cells, layout, run.training);
    estimate_quickly(lighter, run.training, estimate);
    if (estimate.verdict == Verdict::overflows) return;
    run.placed = lighter;
  }
}

Data computed(const Data& source, const Data& names) {
  if (!source.is_text()) return source;
  return evaluate_text(source, [&](const std::string& name, bool optional) {
    if (optional || names.has(name)) return names[name];
    throw Error(fmt::format("`{}` is empty", name), {.where = names[name].origin()});
  });
}

}  // namespace

RunTable::RunTable(const std::filesystem::path& file, const Registry& registry, Defaults defaults, Work& work)
    : csv_(file, {"gpu", "hidden", "seq"}),
      folder_(file.parent_path()),
      registry_(registry),
      defaults_(std::move(defaults)),
      work_(work),
      models_(read_toml_file(shipped_data_folder() / "runs" / "models.toml")),
      schedules_(registry) {
  std::vector<std::int64_t> passed_over;
  for (const Csv::Row& row : csv_.rows()) {
    work.advance(0);
    if (!is_run(row)) {
      passed_over.push_back(static_cast<std::int64_t>(row.line));
      continue;
    }
    try {
      runs_.push_back(read(row));
      runs_.back().row = &row;
    } catch (const Cancelled&) {
      throw;
    } catch (const Error& problem) {
      if (std::string_view(problem.what()).find(csv_.place(row)) != std::string_view::npos) throw;
      throw Error(fmt::format("{}: {}", csv_.place(row), problem.what()));
    }
  }
  if (!passed_over.empty())
    work.note(fmt::format("{}:{}: units, totals or remarks, and no runs", file.string(), number_ranges(passed_over)));
}

/// A row that names a GPU is a run, and so is any other that has a model's sizes: a slip in one must not hide it.
bool RunTable::is_run(const Csv::Row& row) const {
  const Data gpu = csv_.text(row, "gpu");
  if (!gpu.is_null() && (gpus_.contains(gpu.as_text()) || !gpu_shelf.find(gpu.as_text(), folder_).empty())) return true;
  if (gpu.is_null() ? std::ranges::any_of(row.cells, is_summary_label) : is_summary_label(gpu.as_text())) return false;
  return std::ranges::any_of(std::array{"layers", "hidden", "seq"}, [&](const char* column) {
    const Data cell = csv_.text(row, column);
    return !cell.is_null() && is_digits(cell.as_text().substr(0, 1));
  });
}

std::vector<std::string> RunTable::flags(const Csv::Row& row) const {
  const Data cell = csv_.text(row, "flags");
  std::string words = cell.is_null() ? "" : lower(cell.as_text());
  std::erase(words, ' ');
  std::ranges::replace(words, ',', ';');
  return split(words, ';');
}

Data RunTable::required(const Data& cell) const {
  if (!cell.is_null()) return cell;
  throw Error("a value is missing",
              {.where = cell.origin(), .works = "a column of that name, with a value in every row"});
}

const Trainer& RunTable::trainer_of(const Csv::Row& row) {
  if (defaults_.trainer) return *defaults_.trainer;
  const Data cell = csv_.text(row, "stack");
  const std::string typed = cell.is_null() ? default_trainer : cell.as_text();
  if (const auto known = trainers_.find(typed); known != trainers_.end()) return known->second;
  const bool is_new = defaults_.accepts_new_trainers && trainer_shelf.find(split(typed, '+').front(), folder_).empty();
  if (is_new)
    work_.note(fmt::format("no profile is named `{}`, so the habits of {} are assumed", typed, default_trainer));
  return trainers_.try_emplace(typed, is_new ? default_trainer : typed, folder_, cell.origin()).first->second;
}

const Gpu& RunTable::gpu_of(const Csv::Row& row) {
  const Data name = required(csv_.text(row, "gpu"));
  if (!gpus_.contains(name.as_text()))
    gpus_[name.as_text()] = read_gpu(gpu_shelf.locate(name.as_text(), folder_, name.origin()));
  return gpus_.at(name.as_text());
}

Estimator& RunTable::estimator_of(const Csv::Row& row) {
  Data names;
  for (const std::string& column : models_["counts"].as_texts()) {
    const Data& count = names.set(column, csv_.number(row, column));
    if (!count.is_null()) count.as_count(0);
  }
  for (const std::string& column : models_["switches"].as_texts()) {
    if (const Data cell = csv_.text(row, column); !cell.is_null()) names.set(column, is_switched_on(cell));
  }
  const std::vector<std::string> wanted = models_["flags"].as_texts();
  for (const std::string& flag : flags(row)) {
    const std::vector<std::string> sides = split(flag, '=');
    if (!contains(wanted, sides.front())) continue;
    if (sides.size() > 1 && (!is_digits(sides[1]) || sides[1].size() > 9))
      throw Error(fmt::format("the flag `{}` does not end in a count", flag),
                  {.where = csv_.text(row, "flags").origin()});
    names.set(sides.front(), sides.size() > 1 ? Data(std::stoll(sides[1])) : Data(true));
  }
  if (required(names["layers"]).as_count() > max_blocks)
    throw Error("there are too many layers",
                {.where = names["layers"].origin(), .works = fmt::format("up to {}", max_blocks)});
  const std::string key = names.json();
  if (const auto known = estimators_.find(key); known != estimators_.end()) return known->second;

  for (const Data& model : models_["model"].as_list()) {
    if (computed(model["when"], names) != Data(true)) continue;
    Data config;
    for (const Data* keys : {&models_["config"], &model["config"]}) {
      for (const auto& [name, source] : keys->as_table()) config.set(name, computed(source, names));
    }
    config.set_origin(csv_.place(row));
    return estimators_.try_emplace(key, TracedModel(registry_, config, model.text("family")), schedules_).first->second;
  }
  throw Error("no family has the shape of this row",
              {.where = csv_.place(row), .works = "`estimate MODEL`, with the model's config.json"});
}

Constraints RunTable::constraints_of(const Csv::Row& row) const {
  const auto size = [&](const char* column) {
    Data cell = csv_.number(row, column);
    if (!cell.is_null()) cell.as_count();
    // An axis that the table does not mention is not in use.
    return csv_.column(column) == csv_.header().cells.size() ? Data(1) : cell;
  };
  const Data cuts_sequence = csv_.text(row, "sp");
  return {.gpus = csv_.number(row, "gpus"),
          .tp = size("tp"),
          .pp = size("pp"),
          .vpp = size("vpp"),
          .dp = csv_.number(row, "dp"),
          .cp = size("cp"),
          .ep = size("ep"),
          .sequence_parallel = cuts_sequence.is_null() ? Data() : Data(is_switched_on(cuts_sequence)),
          .zero = csv_.number(row, "zero"),
          .micro_batch = csv_.number(row, "micro_batch"),
          .recompute = csv_.text(row, "recompute")};
}

ParallelConfig RunTable::layout_of(const Csv::Row& row, const Run& run) {
  Constraints constraints = constraints_of(row);
  const TrainerProfile& profile = run.training.profile;
  if (constraints.vpp.is_null() && !contains(flags(row), "interleaved")) constraints.vpp = 1;
  if (constraints.vpp.is_null() && profile.usual_chunks >= 1) constraints.vpp = std::llround(profile.usual_chunks);
  if (constraints.dp.is_null()) required(constraints.gpus);
  const bool has_mesh = !constraints.tp.is_null() && !constraints.pp.is_null() && !constraints.cp.is_null();
  ParallelConfig stated = layout_from(has_mesh ? constraints : Constraints{.gpus = required(constraints.gpus)});
  if (has_mesh && constraints.micro_batch.is_null() && stated.pp > 1 && profile.usual_rounds >= 1) {
    const std::int64_t sequences = stated.dp * stated.pp * std::llround(profile.usual_rounds);
    if (run.training.global_batch % sequences == 0)
      constraints.micro_batch = stated.micro_batch = run.training.global_batch / sequences;
  }
  if (has_mesh) require_trainable(stated, run.training, csv_.number(row, "global_batch").origin());
  const bool is_open =
      std::ranges::any_of(std::array{&constraints.vpp, &constraints.ep, &constraints.sequence_parallel,
                                     &constraints.zero, &constraints.micro_batch, &constraints.recompute},
                          &Data::is_null);
  if (has_mesh && !is_open) return stated;
  const Ranking ranking = rank_layouts(*run.estimator, {run.training, constraints}, stated.gpus(), 1, work_);
  if (!ranking.fitting.empty()) return ranking.fitting.front().placed.layout;
  if (ranking.nearest_miss) return ranking.nearest_miss->placed.layout;
  if (has_mesh) return stated;
  throw Error("no layout agrees with the row", {.where = csv_.place(row), .works = "values for tp, pp and cp"});
}

Run RunTable::read(const Csv::Row& row) {
  const Gpu& gpu = gpu_of(row);
  Run run{.estimator = &estimator_of(row), .trainer = &trainer_of(row), .variants = {}, .training = {}, .placed = {}};
  run.variants = run.trainer->variants(gpu.name, flags(row));
  run.training = training_from(gpu, run.trainer->profile(run.variants), required(csv_.number(row, "seq")),
                               required(csv_.number(row, "global_batch")), csv_.text(row, "precision"),
                               csv_.text(row, "attention"));
  run.placed = run.estimator->usual_case(layout_of(row, run), run.training);
  if (run.placed.layout.recompute == Recompute::full && csv_.text(row, "recompute").is_null()) recompute_less(run);
  return run;
}

}  // namespace shardwright::cost
