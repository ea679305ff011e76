#include "pipeline/files/plan_file.hpp"

#include <fmt/format.h>

#include <map>
#include <ranges>
#include <set>
#include <shardwright/error.hpp>
#include <shardwright/files.hpp>
#include <shardwright/text.hpp>

#include "pipeline/files/figures.hpp"

namespace shardwright::pipeline {
namespace {

/// One body's grids, by kind. Throws for a key that is no kind.
const Data::Table& grids_of(const Data& body) {
  std::vector<std::string> names;
  for (const Recompute kind : recompute_kinds) names.emplace_back(name_of(kind));
  body.allow_only(names);
  return body.as_table();
}

CellGrid cell_sizes_from_layers(const Data& layers) {
  CellGrid sizes;
  for (const auto& body : layers.as_table()) {
    for (const auto& [kind, rows] : grids_of(body.second)) {
      if (sizes.empty()) {
        const std::size_t stages = rows.as_list().empty() ? 1 : rows.as_list().front().as_list().size();
        sizes.assign(std::clamp<std::size_t>(rows.as_list().size(), 1, max_chunks),
                     std::vector<std::int64_t>(std::clamp<std::size_t>(stages, 1, max_stages)));
      }
      const CellGrid grid = grid_from(rows, std::ssize(sizes), std::ssize(sizes.front()), 0);
      for (std::size_t c = 0; c < grid.size(); ++c)
        std::ranges::transform(sizes[c], grid[c], sizes[c].begin(), std::plus<>());
    }
  }
  if (sizes.empty()) throw Error("the plan places no layers", {.where = layers.origin()});
  return sizes;
}

/// For each cell in running order, chunk × pp + stage. Without a schedule, the model loops over the stages.
std::vector<std::int64_t> places_of_cells(const Data& run, PipelineShape shape, const Registry& registry) {
  std::vector<std::int64_t> places;
  if (!run.has("schedule")) {
    for (std::int64_t k = 0; k < shape.stages * shape.chunks; ++k) places.push_back(k);
    return places;
  }
  shape.micro_batches = run.has("micro_batches") ? count_from(run["micro_batches"], 1) : 2 * shape.stages;
  require_within_limits(shape);
  const auto& schedule = registry.get<Schedule>(run.text("schedule"), run["schedule"].origin());
  std::multimap<std::int64_t, std::int64_t> by_cell;
  bool is_sound = true;
  for (std::int64_t stage = 0; stage < shape.stages; ++stage) {
    std::set<std::int64_t> cells;
    for (const Task& task : schedule.order(shape, stage)) cells.insert(task.cell);
    is_sound &= std::ssize(cells) == shape.chunks;
    for (std::int64_t chunk = 0; const std::int64_t cell : cells) by_cell.emplace(cell, chunk++ * shape.stages + stage);
  }
  for (const auto& [cell, place] : by_cell) {
    is_sound &= cell == std::ssize(places);
    places.push_back(place);
  }
  if (is_sound) return places;
  throw Error(fmt::format("the schedule `{}` does not put {} on each stage", run.text("schedule"),
                          plural(shape.chunks, "cell")),
              {.where = run["schedule"].origin()});
}

/// Runs of blocks in running order, each a `kind` and a `count`. Within a cell, each body's recomputation falls off.
Data kinds_of_blocks(const Data& layers, const std::vector<std::int64_t>& places, PipelineShape shape) {
  Data kinds = Data::List{};
  for (const std::int64_t place : places) {
    for (const auto& body : layers.as_table()) {
      for (const Recompute kind : std::views::reverse(recompute_kinds)) {
        const Data& rows = body.second[name_of(kind)];
        if (rows.is_null()) continue;
        const Data& count = rows.as_list()[place / shape.stages].as_list()[place % shape.stages];
        kinds.push(Data{{"kind", std::string(name_of(kind))}, {"count", count_from(count, 0)}});
      }
    }
  }
  return kinds;
}

}  // namespace

CellGrid grid_from(const Data& rows, std::int64_t chunks, std::int64_t stages, std::int64_t least) {
  const auto is_row = [&](const Data& row) { return row.is_list() && std::ssize(row.as_list()) == stages; };
  if (!rows.is_list() || std::ssize(rows.as_list()) != chunks || !std::ranges::all_of(rows.as_list(), is_row)) {
    throw Error(fmt::format("expected {} of {}", plural(chunks, "list"), plural(stages, "number")),
                {.where = rows.origin(),
                 .cause = fmt::format("vpp is {} and pp is {}", chunks, stages),
                 .works = "a list for each chunk, with a number for each stage"});
  }
  CellGrid grid;
  for (const Data& row : rows.as_list()) {
    grid.emplace_back();
    for (const Data& count : row.as_list()) grid.back().push_back(count_from(count, least));
  }
  return grid;
}

Data layers_data(const Problem& problem, const TaskGraph& graph, const StagePlan& plan) {
  Data layers;
  const CellGrid zeros(graph.shape().chunks, std::vector<std::int64_t>(graph.shape().stages));
  for (std::size_t b = 0; b < problem.bodies.size(); ++b) {
    Data& kinds = layers.set(problem.bodies[b].name, Data::Table{});
    for (const Recompute kind : recompute_kinds) {
      CellGrid grid = zeros;
      for (std::size_t k = 0; k < graph.cells(); ++k)
        grid[graph.chunk_of(k)][graph.stage_of(k)] = plan.cells[k][b][kind];
      if (grid != zeros) kinds.set(name_of(kind), grid);
    }
  }
  return layers;
}

StagePlan plan_from_layers(const Data& layers, const Problem& problem, const TaskGraph& graph) {
  std::vector<std::string> names;
  for (const Body& body : problem.bodies) names.push_back(body.name);
  layers.allow_only(names);
  StagePlan plan{{graph.cells(), std::vector<KindCounts>(names.size())}};
  for (std::size_t b = 0; b < names.size(); ++b) {
    for (const auto& [name, rows] : grids_of(layers.at(names[b]))) {
      const Recompute kind = *std::ranges::find(recompute_kinds, name, [](Recompute one) { return name_of(one); });
      const CellGrid grid = grid_from(rows, graph.shape().chunks, graph.shape().stages, 0);
      for (std::size_t k = 0; k < graph.cells(); ++k)
        plan.cells[k][b][kind] = grid[graph.chunk_of(k)][graph.stage_of(k)];
    }
  }
  return plan;
}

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
  const CellGrid sizes = cell_sizes_from_layers(file.at("layers"));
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
  result.set("pipeline", {{"layers", std::move(counts)},
                          {"places", places},
                          {"recompute", kinds_of_blocks(file["layers"], places, shape)},
                          {"schedule", file["run"]["schedule"]},
                          {"micro_batches", file["run"]["micro_batches"]}});
  return result;
}

}  // namespace shardwright::pipeline
