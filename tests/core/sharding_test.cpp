#include <shardwright/dim.hpp>
#include <shardwright/pattern.hpp>
#include <shardwright/spec_data.hpp>

#include "base/parse.hpp"
#include "placements.hpp"
#include "support.hpp"

namespace shardwright::testing {
namespace {

std::vector<Ranges> dealt(const Dim& dim, std::int64_t tp) {
  std::vector<Ranges> all(tp);
  for (std::int64_t rank = 0; rank < tp; ++rank)
    all[rank] = ranges_of({{{"tp"}, dim.grain}}, dim.size, Mesh({{"tp", tp}}), rank);
  return all;
}

}  // namespace

TEST_CASE("every layout agrees with DTensor") {
  const auto file = shared_file("spmd/layouts.json");
  if (file.empty()) return;
  const Data cases = read_json_file(file);
  REQUIRE(cases.as_list().size() > 200);
  for (const Data& example : cases.as_list()) {
    INFO(example.text("id"));
    const Shape shape = example["shape"].as_ints();
    const Mesh mesh = numbered_mesh(example["mesh"]);
    const Spec spec = spec_of_placements(example["placements"], shape.size());
    for (std::int64_t rank = 0; rank < mesh.ranks(); ++rank) {
      CHECK(region_of(spec, shape, mesh, rank) == region_from(example["ranks"].as_list()[rank], shape));
    }
  }
}

TEST_CASE("ranks count over the standard axes in a fixed order, tp fastest") {
  const Mesh mesh({{"tp", 2}, {"y", 2}, {"x", 3}, {"dp", 2}, {"pp", 2}});
  CHECK(to_string(mesh) == "pp 2 × dp 2 × y 2 × x 3 × tp 2");
  CHECK(mesh.coordinate(29, "pp") == 1);
  CHECK(mesh.coordinate(29, "x") == 2);
  CHECK(mesh.coordinate(29, "absent") == 0);
  CHECK(mesh.stored().ranks() == 24);
  CHECK(mesh.stored_rank(41) == 17);
  CHECK_REFUSED(Mesh({{"tp", 1 << 20}, {"pp", 2}}), "more than 1,048,576 ranks");
}

TEST_CASE("a plain dim is cut as torch.chunk does, and units differ by at most one") {
  CHECK(dealt(Dim{5}, 4) == std::vector<Ranges>{{{0, 2}}, {{2, 4}}, {{4, 5}}, {}});
  CHECK(dealt(Dim::of_units(5, 10, "heads"), 4) == std::vector<Ranges>{{{0, 20}}, {{20, 30}}, {{30, 40}}, {{40, 50}}});
}

TEST_CASE("KV heads follow their query heads") {
  const Dim query = Dim::of_units(14, 1, "heads");
  const Dim key = Dim::following(query, 2, 1);
  CHECK(dealt(key, 3) == std::vector<Ranges>{{{0, 1}}, {{0, 2}}, {{1, 2}}});
  // Interleaved by group: seven queries, a key and a value, twice.
  CHECK(dealt(Dim::fused({query, key, key}, 2), 3) ==
        std::vector<Ranges>{{{0, 5}, {7, 9}}, {{5, 12}, {16, 18}}, {{12, 18}}});
}

TEST_CASE("a pattern table answers for its patterns, modes and parameters") {
  Patterns table("linear", {"weight", "bias"});
  table.pattern("tp1d", "col", {{"weight", cut("out")}, {"bias", cut("out")}})
      .pattern("tp1d", "row", {{"weight", cut("in")}, {"bias", replicated()}});
  CHECK(table.parameters() == std::vector<std::string>{"weight", "bias"});
  CHECK(table.has("tp1d", "row"));
  CHECK_FALSE(table.has("tp2d"));
  CHECK_FALSE(table.has("tp1d", "default"));
  CHECK(table.modes("tp1d") == std::vector<std::string>{"col", "replicate", "row"});
  CHECK(table.default_mode("tp1d") == "col");
  CHECK(table.default_mode("tp1d", "row").default_mode("tp1d") == "row");
  CHECK(table.placements("tp1d", "row").at("weight") == cut("in"));
  CHECK_REFUSED(table.placements("tp1d", "column"), "did you mean `col`?");
  CHECK_REFUSED(table.default_mode("tp2d"), "no pattern `tp2d`");
  CHECK_REFUSED(table.pattern("tp2d", "a", {{"weight", cut("out")}}), "omits the parameter `bias`");
  CHECK_REFUSED(table.pattern("tp2d", "a", {{"weight", {}}, {"bias", {}}, {"gain", {}}}), "unknown parameter `gain`");
  CHECK_REFUSED(table.pattern("tp2d", "a", {{"weight", cut("out").cut("in", {"tp"})}, {"bias", {}}}),
                "twice over axis tp");
  CHECK_FALSE(table.has("tp2d"));
}

}  // namespace shardwright::testing
