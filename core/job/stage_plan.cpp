#include "job/stage_plan.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>

#include "base/parse.hpp"
#include "pipeline/files/figures.hpp"
#include "pipeline/files/plan_file.hpp"

namespace shardwright {
namespace {
using namespace pipeline;

/// For each cell in running order, chunk × pp + stage. Without a schedule, the model loops over the stages.
std::vector<std::int64_t> places_of_cells(const Data& run, PipelineShape shape, const Registry& registry) {
  std::vector<std::int64_t> places;
  if (!run.has("schedule")) {
    for (std::int64_t k = 0; k < shape.stages * shape.chunks; ++k) places.push_back(k);
    return places;
  }
  shape.micro_batches = run.has("micro_batches") ? count_from(run["micro_batches"], 1) : 2 * shape.stages;
  const std::string name = run.text("schedule");
  const TaskGraph graph(registry.get<Schedule>(name, run["schedule"].origin()), name, shape);
  for (std::size_t k = 0; k < graph.cells(); ++k)
    places.push_back(static_cast<std::int64_t>(graph.chunk_of(k) * graph.stages().size() + graph.stage_of(k)));
  return places;
}

}  // namespace

Data with_stage_plan(const Data& settings, const Registry& registry) {
  const Data& path = settings["pipeline"]["plan"];
  if (path.is_null()) return settings;
  if (const Data& counts = settings["pipeline"]["layers"]; !counts.is_null()) {
    throw Error("both a stage plan and counts of layers are given",
                {.where = counts.origin(), .works = "only one of --stage-plan and --layers"});
  }
  const Data file = read_json_file(path.as_text());
  if (!file.flag("fits", true)) {
    throw Error("the stage plan does not fit its memory limit",
                {.where = file["fits"].origin(), .works = "run `balance` again with more --memory"});
  }
  const Grid sizes = cell_sizes_from_layers(file.at("layers"));
  const PipelineShape shape{std::ssize(sizes.front()), std::ssize(sizes)};

  Data mesh = settings["mesh"];
  for (const auto& [axis, planned] : {std::pair("pp", shape.stages), {"vpp", shape.chunks}}) {
    if (!mesh.has(axis)) mesh.set(axis, planned);
    if (mesh[axis].as_int() == planned) continue;
    throw Error(fmt::format("{} is for {} = {}, not {}", path.as_text(), axis, planned, mesh[axis].as_int()),
                {.where = mesh[axis].origin(), .works = fmt::format("leave {} out, or balance again for it", axis)});
  }
  const std::vector<std::int64_t> places = places_of_cells(file["run"], shape, registry);
  Data counts;
  for (const std::int64_t place : places) counts.push(sizes[place / shape.stages][place % shape.stages]);
  counts.set_origin(file["layers"].origin());
  Data result = settings;
  result.set("mesh", std::move(mesh));
  result.set("pipeline", {{"layers", std::move(counts)}, {"places", places}});
  return result;
}

}  // namespace shardwright
