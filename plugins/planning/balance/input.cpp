// From settings and files to the problem that `balance` solves.
#include <fmt/format.h>

#include <shardwright/files.hpp>
#include <shardwright/text.hpp>

#include "balance/parts.hpp"
#include "pipeline/exporting.hpp"
#include "pipeline/files/figures.hpp"
#include "pipeline/files/mindformers.hpp"
#include "pipeline/files/yaml.hpp"

namespace shardwright {
namespace {
using namespace pipeline;

/// The keys of a layer file's `run`, each from the first source that has it.
class RunKeys {
 public:
  explicit RunKeys(const Data& settings) {
    const Data& own = settings["balance"];
    sources_.push_back({{"stages", settings["mesh"]["pp"]},
                        {"interleave", settings["mesh"]["vpp"]},
                        {"micro_batches", own["micro_batches"]},
                        {"memory_limit", own["memory"]},
                        {"constant_memory", own["constant_memory"]},
                        {"schedule", own["schedule"]}});
  }

  void fall_back_on(const Data& run) { sources_.push_back(run); }
  bool is_chosen(std::string_view key) const { return sources_.front().has(key); }

  const Data& operator[](std::string_view key) const {
    const auto found = std::ranges::find_if(sources_, [&](const Data& source) { return source.has(key); });
    return (found == sources_.end() ? sources_.front() : *found)[key];
  }

  const Data& required(std::string_view key, std::string_view flag) const {
    if (const Data& value = (*this)[key]; !value.is_null()) return value;
    throw Error(fmt::format("`{}` is missing", key),
                {.works = fmt::format("{}, or `{}` under `run` in the layer file", flag, key)});
  }

 private:
  Data::List sources_;
};

TaskGraph graph_for(const RunKeys& run, const Registry& registry) {
  PipelineShape shape{count_from(run.required("stages", "--pp"), 1),
                      run["interleave"].is_null() ? 1 : count_from(run["interleave"], 1),
                      count_from(run.required("micro_batches", "--micro-batches"), 1)};
  const auto named = [&](const Data& name) -> const Schedule& {
    return registry.get<Schedule>(name.as_text(), name.origin());
  };
  // A flag for one of the schedule and the chunks also overrules a file's word on the other, if the two clash.
  Data name = run["schedule"];
  if (!name.is_null()) {
    const std::int64_t fixed = named(name).fixed_chunks();
    const bool suits = fixed == 0 ? shape.chunks > 1 : shape.chunks == fixed;
    if (run.is_chosen("interleave") && !run.is_chosen("schedule") && !suits) name = {};
    const bool chunks_are_open =
        run["interleave"].is_null() || (run.is_chosen("schedule") && !run.is_chosen("interleave"));
    if (fixed != 0 && chunks_are_open) shape.chunks = fixed;
  }
  if (name.is_null()) name = usual_schedule(shape);
  return {named(name), name.as_text(), shape};
}

bool is_plan_json(const Data& file) { return file.is_table() && file["layers"].is_table(); }

void require_same_run(const Data& said, const Problem& problem, const TaskGraph& graph) {
  const PipelineShape& shape = graph.shape();
  for (const auto& [key, ours] :
       {std::pair("stages", shape.stages), {"interleave", shape.chunks}, {"layers", problem.layers()}}) {
    if (!said.has(key) || whole_from(said[key]) == ours) continue;
    throw Error(fmt::format("the plan to score has {} = {}, and this job has {}", key, said[key].json(), ours),
                {.where = said[key].origin(), .works = "the same layers, --pp and --vpp for both"});
  }
  if (!pipeline_of(graph, problem.layers()).loops) {
    throw Error(fmt::format("MindFormers does not place cells as `{}` does", graph.name()),
                {.works = "the plan as JSON, or another --schedule"});
  }
}

Rival rival(std::string name, StagePlan plan, const BalanceInput& input, const std::string& where) {
  try {
    Score score = simulate(input.problem, input.graph, plan);
    return {std::move(name), {std::move(plan), std::move(score)}};
  } catch (const Error& problem) {
    throw Error(problem.what(), {.where = where});
  }
}

Data read_plan_to_score(const Data& path) {
  if (path.is_null()) return {};
  return lower(path.as_text()).ends_with(".json") ? read_json_file(path.as_text()) : read_yaml_file(path.as_text());
}

Layers read_layer_files(const Session& session) {
  const Data& own = session.settings()["balance"];
  if (!own.has("layers"))
    throw Error("no layer file is given", {.works = "name one after the command, or set `layers` under [balance]"});
  const Location path = typed_location(session.registry(), own["layers"].text("name"), own["layers"].text("base"));
  if (is_directory(path) || path.filename() == "config.json")
    throw Error(fmt::format("{} is a model, and no GPU is given", path.string()),
                {.works = "--gpu, such as --gpu H100-80GB"});
  // A job's other steps may need these, but a flag that is passed over would mislead.
  if (!session.settings().has("job_file")) session.refuse_settings(training_keys(), "balancing a layer file");
  const Warn warn = notes_of(session);
  const Data file = read_json_file(path);
  std::vector<Problem> profiles{read_layers(file, own.flag("twice_forward"), warn)};
  for (const std::string& other : own["average"].as_texts())
    profiles.push_back(read_layers(read_json_file(other), own.flag("twice_forward"), warn));
  file["run"].allow_only({"stages", "interleave", "micro_batches", "memory_limit", "constant_memory", "schedule"});
  if (file.has("stage_const_mem"))
    warn("`stage_const_mem` is not added: SAPP leaves it inside the head and the tail; see --constant-memory");
  return {file["name"].is_text() ? file.text("name") : "", mean_layers(profiles, warn), file["run"], {}};
}

}  // namespace

Warn notes_of(const Session& session) {
  return [&work = session.work()](const std::string& text) { work.note(text); };
}

BalanceInput read_balance_input(const Session& session) {
  const Data& own = session.settings()["balance"];
  Layers layers = session.settings()["cluster"].has("gpu") ? estimate_layers(session) : read_layer_files(session);
  Problem& problem = layers.problem;

  RunKeys run(session.settings());
  run.fall_back_on(layers.run);
  const Data theirs = read_plan_to_score(own["score"]);
  std::vector<mindformers::Entry> entries;
  if (own.has("score") && !is_plan_json(theirs)) entries = mindformers::entries_in(theirs);
  run.fall_back_on(entries.empty() ? theirs["run"] : entries.front().run);
  TaskGraph graph = graph_for(run, session.registry());
  require_fillable(problem, graph.cells());
  problem.limit_mb = megabytes_from(run.required("memory_limit", "--memory"));
  if (!run["constant_memory"].is_null()) problem.constant_mb = megabytes_from(run["constant_memory"]);

  BalanceInput input{layers.name, std::move(problem), std::move(graph), {}, layers.accuracy};
  if (is_plan_json(theirs)) {
    input.given.push_back(
        rival("yours", plan_from_layers(theirs["layers"], input.problem, input.graph), input, theirs.origin()));
  }
  for (const auto& [name, keys, said] : entries) {
    require_same_run(said, input.problem, input.graph);
    input.given.push_back(rival(name.empty() ? "yours" : name,
                                mindformers::plan_from_keys(keys, input.problem, input.graph.shape()), input,
                                keys["offset"].origin()));
  }
  return input;
}

}  // namespace shardwright
