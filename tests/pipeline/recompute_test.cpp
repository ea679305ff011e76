// Kinds of recomputation, and MindFormers' way of writing them down.
#include <shardwright/recompute.hpp>

#include "../../plugins/exporters/mindformers_keys.hpp"
#include "../core/support.hpp"
#include "base/parse.hpp"
#include "pipeline/files/mindformers.hpp"

namespace shardwright::pipeline {
namespace {
using Kinds = std::vector<Recompute>;
constexpr auto none = Recompute::none;
constexpr auto comm = Recompute::comm;
constexpr auto full = Recompute::full;

std::vector<KindCounts> cells_in(const Data& counts) {
  std::vector<KindCounts> cells;
  for (const Recompute kind : recompute_kinds) {
    std::size_t k = 0;
    for (const Data& row : counts.at(name_of(kind)).as_list()) {
      for (const std::int64_t count : row.as_ints())
        (k++ < cells.size() ? cells[k - 1] : cells.emplace_back())[kind] = count;
    }
  }
  return cells;
}

Data keys_for(const std::vector<KindCounts>& counts, std::int64_t stages) {
  StagePlan plan;
  for (const KindCounts& cell : counts) plan.cells.push_back({cell});
  return exporters::mindformers_keys(cells_of(plan), stages);
}

TEST_CASE("a profile knows the kinds that it offers") {
  const RecomputeProfile profile{{{full, {1, 30}}, {comm, {5, 22}}}};
  CHECK(profile.offered() == Kinds{comm, full});
  CHECK(profile.not_offered() == Kinds{none, Recompute::select, Recompute::both});
  CHECK(profile.least() == comm);
  CHECK(profile.most() == full);
  CHECK_REFUSED(RecomputeProfile().most(), "offers no kind");
  const std::vector<std::map<Recompute, std::int64_t>> expected{
      {{comm, 0}, {full, 0}}, {{comm, 1}, {full, 0}}, {{comm, 0}, {full, 1}}, {{comm, 1}, {full, 1}}};
  CHECK(profile.assignments(2) == expected);
  CHECK(profile.assignments(7).size() == 49);
  CHECK_REFUSED(profile.assignments(1001), "a million");
}

TEST_CASE("profiles are averaged kind by kind, with a warning where they differ") {
  const RecomputeProfile a{{{none, {10, 20}}, {full, {1, 30}}}};
  const RecomputeProfile b{{{none, {14, 22}}}};
  std::vector<std::string> warnings;
  const auto warn = [&](const std::string& text) { warnings.push_back(text); };
  CHECK(mean_profile({a, a, a}, warn) == a);
  CHECK(warnings.empty());
  CHECK(mean_profile({a, b}, warn) == RecomputeProfile{{{none, {12, 21}}, {full, {1, 30}}}});
  REQUIRE(warnings.size() == 1);
  CHECK(warnings[0].starts_with("`full` is offered by only 1 of 2"));
}

TEST_CASE("MindFormers keys convert both ways as the reference does") {
  const auto path = testing::shared_file("pipeline/conversions.json");
  if (path.empty()) return;
  const Data file = read_json_file(path);
  for (const Data& example : file["cases"].as_list()) {
    CAPTURE(example.text("name"));
    const PipelineShape shape{example["stages"].as_int(), example["interleave"].as_int()};
    Problem problem;
    problem.bodies.push_back({"body", example["layers"].as_int(), 0, 0, {}});
    const auto read = [&] {
      std::vector<KindCounts> cells;
      for (const auto& cell : mindformers::plan_from_keys(example["yaml"], problem, shape).cells)
        cells.push_back(cell[0]);
      return cells;
    };
    if (!example.flag("well_formed")) {
      CHECK_THROWS_AS(read(), Error);
    } else if (example.text("direction") == "counts_to_yaml") {
      CHECK(keys_for(cells_in(example["counts"]), shape.stages) == example["yaml"]);
      CHECK(read() == cells_in(example["counts_again"]));
    } else if (example.has("counts")) {
      CHECK(read() == cells_in(example["counts"]));
      CHECK(keys_for(read(), shape.stages) == example["yaml_again"]);
    } else {
      CHECK(keys_for(read(), shape.stages)["offset"].as_list().at(0) == example["yaml"]["offset"]);
    }
  }
}

}  // namespace
}  // namespace shardwright::pipeline
