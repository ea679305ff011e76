// search: the layouts that fit, fastest first.
#include <fmt/format.h>

#include <shardwright/text.hpp>

#include "commands.hpp"
#include "cost/coverage.hpp"
#include "estimate/launch.hpp"
#include "estimate/parts.hpp"
#include "pipeline/exporting.hpp"
#include "report/charts.hpp"

namespace shardwright {
namespace {
using namespace cost;

constexpr std::int64_t default_top = 10;
constexpr const char* default_exporter = "megatron";

const std::vector<std::string> columns{"#",         "tp",     "pp",          "vpp",  "dp",
                                       "cp",        "ep",     "sp",          "zero", "micro-batch",
                                       "recompute", "step s", "utilisation", "GiB",  "verdict"};

/// One for each of the columns: the text, and what it sorts by.
std::vector<std::pair<std::string, Data>> cells_of(std::size_t place, const Data& estimate) {
  std::vector<std::pair<std::string, Data>> cells{{std::to_string(place), place}};
  for (const auto& [key, value] : estimate["layout"].as_table())
    cells.emplace_back(value.is_text()   ? value.as_text()
                       : value.is_bool() ? (value.as_bool() ? "on" : "off")
                                         : value.json(),
                       value);
  cells.emplace_back(fmt::format("{:#.4g}", estimate["step_s"].as_real()), estimate["step_s"]);
  cells.emplace_back(fmt::format("{:.1f}%", 100 * estimate["utilisation"].as_real()), estimate["utilisation"]);
  cells.emplace_back(fmt::format("{:.1f}", estimate["needed_gib"].as_real()), estimate["needed_gib"]);
  cells.emplace_back(estimate.text("verdict"), Data());
  return cells;
}

class Search {
 public:
  explicit Search(const Session& session)
      : session_(session),
        settings_(session.settings()),
        target_(pipeline::exporter_name(session.registry(),
                                        is_exporting() ? settings_["search"]["export"] : Data(default_exporter))),
        exporter_(session.registry().get<Exporter>(target_)),
        job_(session, exporter_.profile().empty() ? default_trainer : exporter_.profile().c_str(), {}),
        space_{job_.training, constraints_of(settings_), is_exporting() ? runnable_by(exporter_) : ConfigFilter()},
        gpus_(checked_gpus()),
        ranking_(rank_layouts(job_.estimator, space_, gpus_, settings_["search"].integer("top", default_top),
                              session.work())),
        balanced_(balance_leaders(job_.estimator, space_, ranking_, exporter_, session.work())) {}

  Result answer() {
    if (ranking_.fitting.empty() && !ranking_.nearest_miss) refuse_constraints();
    Data::List layouts;
    for (const Candidate& one : ranking_.fitting) layouts.push_back(data_of(one));
    Result result{.ok = balanced_ || !layouts.empty(),
                  .data = {{"layouts", layouts},
                           {"balanced", balanced_ ? data_of(*balanced_) : Data()},
                           {"estimated", ranking_.estimated},
                           {"pruned", ranking_.pruned},
                           {"simulated", ranking_.simulated}},
                  .text = fmt::format("{}\n{} estimated, {} pruned, {} simulated\n\n", title_of(job_, gpus_),
                                      plural(ranking_.estimated, "layout"), with_commas(ranking_.pruned),
                                      with_commas(ranking_.simulated))};
    const Candidate& best = balanced_ ? *balanced_ : result.ok ? ranking_.fitting.front() : *ranking_.nearest_miss;
    const Data best_data = data_of(best);
    if (result.ok) {
      result.text += ranking_text(layouts);
      result.text += fmt::format("{}: {}", balanced_ ? "best, once balanced" : "best", estimate_text(best, best_data));
      if (best_data.has("launch")) result.text += fmt::format("\nfor {}:\n{}", target_, best_data.text("launch"));
      if (const Data& output = settings_["output"]["path"]; !output.is_null())
        session_.write_file(output, is_exporting() ? best_data.text("launch") : result.data.json(2) + "\n");
    } else {
      add_advice(result, best, best_data);
    }
    if (settings_.has("report")) write_report(layouts, best, best_data);
    return result;
  }

 private:
  bool is_exporting() const { return settings_["search"].has("export"); }

  /// The constraints alone must add up, whatever is chosen for the rest.
  std::int64_t checked_gpus() const {
    Constraints constraints = space_.constraints;
    const bool has_open_axis = constraints.tp.is_null() || constraints.pp.is_null() || constraints.cp.is_null();
    if (has_open_axis) constraints.dp = constraints.ep = constraints.vpp = {};
    ParallelConfig layout = layout_from(constraints);
    const std::int64_t gpus = layout.gpus();
    if (has_open_axis) layout = {.tp = gpus, .micro_batch = layout.micro_batch};
    require_trainable(layout, job_.training, settings_["training"]["global_batch"].origin());
    return gpus;
  }

  [[noreturn]] void refuse_constraints() {
    if (!space_.constraints.tp.is_null())
      job_.estimator.model().workload({.tp = space_.constraints.tp.as_int()}, job_.training.seq);
    throw Error(
        fmt::format("no layout of {} is valid{}", plural(gpus_, "GPU"),
                    is_exporting() ? fmt::format(" for {}", target_) : ""),
        {.cause = fmt::format("GPUs = tp × pp × dp × cp, where tp divides the heads, pp × vpp is at most {}, ep "
                              "divides the experts, and dp × micro-batch divides the global batch of {}",
                              job_.estimator.model().blocks().size(), job_.training.global_batch),
         .works = fmt::format("fewer pinned choices, or a global batch that is a multiple of {}", gpus_)});
  }

  Data data_of(const Candidate& one) {
    Data data = estimate_data(job_, one);
    if (runnable_by(exporter_)(one.placed.layout, job_.training, *one.placed.workload))
      data.set("launch", exporter_.write(launch_of(session_, job_, one)).text);
    return data;
  }

  /// Settings that fit on one line are shown for every layout.
  std::string ranking_text(const Data::List& layouts) const {
    if (layouts.empty()) return {};
    std::vector<std::vector<std::string>> rows{columns};
    std::vector<std::vector<std::string>> launches;
    for (const Data& one : layouts) {
      std::vector<std::string> row;
      for (const auto& [text, key] : cells_of(rows.size(), one)) row.push_back(text);
      const std::vector<std::string> lines = split(one.text("launch", "(it cannot run this layout)\n"), '\n');
      if (lines.size() == 2) launches.push_back({row.front(), lines.front()});
      rows.push_back(std::move(row));
    }
    return aligned(rows) + (launches.empty() ? "\n" : fmt::format("\nflags for {}:\n{}\n", target_, aligned(launches)));
  }

  void add_advice(Result& result, const Candidate& miss, const Data& miss_data) {
    const std::optional<ParallelConfig> fewest = on_fewest_gpus(job_.estimator, space_, session_.work());
    result.data.set("nearest_miss", miss_data);
    result.data.set("fewest_gpus", fewest ? Data(fewest->gpus()) : Data());
    result.text += fmt::format("nothing fits; the nearest miss: {}\n", estimate_text(miss, miss_data));
    result.text +=
        fewest ? fmt::format("the fewest GPUs that would do: --gpus {}, as {}\n", fewest->gpus(), to_string(*fewest))
               : fmt::format(
                     "no count of GPUs up to {} would do: try a shorter --seq, another --gpu, or fewer "
                     "pinned choices\n",
                     with_commas(max_advised_gpus));
  }

  void write_report(const Data::List& layouts, const Candidate& best, const Data& best_data) {
    report::Page page(title_of(job_, gpus_));
    std::vector<report::Point> points;
    std::vector<std::vector<report::Cell>> rows;
    for (const Data& one : layouts) {
      const std::size_t place = rows.size() + 1;
      points.push_back({std::to_string(place), to_string(ranking_.fitting[place - 1].placed.layout),
                        one["needed_gib"].as_real(), one["step_s"].as_real(),
                        one.text("verdict") != name_of(Verdict::fits)});
      auto& row = rows.emplace_back();
      for (const auto& [text, key] : cells_of(place, one))
        row.push_back(key.is_number() ? report::Cell(text, key.as_real()) : report::Cell(text));
    }
    if (!layouts.empty()) {
      page.heading("Time against memory");
      page.figure(report::time_against_memory(points, "GiB on the fullest stage; red is tight", "seconds a step",
                                              job_.training.gpu.memory_bytes / gib));
      page.table(columns, rows);
    }
    page.heading(balanced_         ? "The best layout, once balanced"
                 : layouts.empty() ? "Nothing fits: the nearest miss"
                                   : "The best layout");
    page.listing(fmt::format("{}\n{}\n{}", to_string(best.placed.layout), summary_of(best_data),
                             accuracy_text(best_data["accuracy"])));
    if (best_data.has("launch")) page.listing(best_data.text("launch"));
    add_estimate(page, session_, job_, best);
    session_.write_file(settings_["report"], page.html());
  }

  const Session& session_;
  const Data& settings_;
  std::string target_;
  const Exporter& exporter_;
  TrainingJob job_;
  ConfigSpace space_;
  std::int64_t gpus_;
  Ranking ranking_;
  std::optional<Candidate> balanced_;
};

}  // namespace

Result search_command(const Session& session) {
  const Data& settings = session.settings();
  if (!settings["cluster"].has("gpus")) throw Error("the count of GPUs is not given", {.works = "--gpus N"});
  if (!settings["training"].has("global_batch"))
    throw Error("the global batch is not given", {.works = "--global-batch N, in sequences"});
  session.guard_files({settings["output"]["path"], settings["report"]});
  return Search(session).answer();
}

}  // namespace shardwright
