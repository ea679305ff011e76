#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "base/parse.hpp"
#include "execute/cluster.hpp"
#include "execute/op_trial.hpp"
#include "placements.hpp"
#include "program/lowering.hpp"
#include "random_specs.hpp"
#include "support.hpp"

namespace shardwright::testing {
namespace {

using Floats = std::vector<float>;

const Op& shipped_op(const std::string& name) {
  static const Host host(shipped_plugins());
  return host.registry().get<Op>(name);
}

/// An op's results on one rank, for float inputs.
std::vector<Floats> results_of(const std::string& name, std::vector<std::pair<Shape, Floats>> inputs,
                               const Data& attributes) {
  const Op& op = shipped_op(name);
  const auto array = [](const Shape& shape, Floats& values) {
    return Array{shape, whole(shape), shape, DType::f32, reinterpret_cast<std::byte*>(values.data())};
  };
  Kernel kernel{
      .inputs = {}, .outputs = {}, .attributes = attributes, .parallel = [](std::int64_t items, const auto& work) {
        work({0, items});
      }};
  std::vector<Shape> shapes;
  for (auto& input : inputs) kernel.inputs.push_back(array(shapes.emplace_back(input.first), input.second));
  const Signature signature = op.signature(shapes, attributes);
  std::vector<Floats> results(signature.outputs.size());
  for (std::size_t i = 0; i < results.size(); ++i)
    kernel.outputs.push_back(array(signature.outputs[i].shape, results[i] = Floats(count(signature.outputs[i].shape))));
  op.compute(kernel);
  return results;
}

bool near(const Floats& a, const Floats& b) {
  return std::ranges::equal(a, b, [](float x, float y) { return std::fabs(x - y) < 1e-5F; });
}

/// Each element is its own flat index, times the sum of 2^coordinate over the terms that make it up.
Floats numbered(const Shape& shape, const Region& region, float weight) {
  Floats values;
  for (const std::int64_t index : flat_indices(shape, region)) values.push_back(static_cast<float>(index) * weight);
  return values;
}

float weight_of(const Spec& held, const Spec& original, const Mesh& mesh, std::int64_t rank) {
  std::int64_t weight = 1;
  for (const std::string& axis : original.partial) {
    const bool is_pending = std::ranges::count(held.partial, axis) > 0;
    weight *= is_pending ? std::int64_t{1} << mesh.coordinate(rank, axis) : (std::int64_t{1} << mesh.size(axis)) - 1;
  }
  return static_cast<float>(weight);
}

/// Holds one step to the textbook meaning of its name, by the sets of elements that a rank and its group hold.
void check_meaning(const Shape& shape, const Spec& from, const Reshard& step, const Mesh& mesh) {
  using Set = std::set<std::int64_t>;
  const auto held = [&](const Spec& spec, std::int64_t rank) {
    const Shape flat = flat_indices(shape, region_of(spec, shape, mesh, rank));
    return Set(flat.begin(), flat.end());
  };
  using enum Collective;
  const bool reduces = step.collective == all_reduce || step.collective == reduce_scatter;
  if (step.collective != copy)
    REQUIRE(from.partial.size() - step.spec.partial.size() == (reduces ? step.axes.size() : 0));
  for (std::int64_t rank = 0; rank < mesh.ranks(); ++rank) {
    Set given;
    Set taken;
    for (std::int64_t other = 0; other < mesh.ranks(); ++other) {
      std::int64_t moved = other;
      for (const std::string& axis : step.axes) moved = mesh.neighbour(moved, axis, mesh.coordinate(rank, axis));
      if (moved != rank) continue;
      given.merge(held(from, other));
      taken.merge(held(step.spec, other));
    }
    REQUIRE(std::ranges::includes(given, taken));
    if (step.collective == slice) REQUIRE(step.axes.empty());
    if (reduces) REQUIRE(held(from, rank) == given);
    if (step.collective == all_reduce || step.collective == all_gather) REQUIRE(held(step.spec, rank) == given);
    if (step.collective == reduce_scatter || step.collective == all_to_all) REQUIRE(taken == given);
  }
}

/// Lowers a change of spec, runs its collectives and checks the values. Returns the elements that each rank received.
Shape run_lowered(const Shape& shape, const Spec& from, const Spec& to, const Mesh& mesh) {
  INFO(to_string(from) << " to " << to_string(to) << " on " << to_string(mesh));
  ProcessGroup processes;
  ThreadPool pool(2);
  Memory memory;
  Cluster cluster(mesh, processes, pool, memory);
  Parts parts;
  for (std::int64_t rank = 0; rank < mesh.ranks(); ++rank) {
    const Floats values = numbered(shape, region_of(from, shape, mesh, rank), weight_of(from, from, mesh, rank));
    std::ranges::copy(values, reinterpret_cast<float*>(parts.emplace_back(memory.take(4 * std::ssize(values))).get()));
  }
  Shape received(mesh.ranks());
  Spec now = from;
  for (const Reshard& step : lower_reshard(shape, from, to, mesh)) {
    INFO(name_of(step.collective) << " to " << to_string(step.spec));
    if (count(shape) < 1000) check_meaning(shape, now, step, mesh);
    const Redistribution copies = plan_redistribution(shape, now, step.spec, mesh, step.axes);
    for (const auto* round : {&copies.collect, &copies.spread}) {
      for (const auto& copy : *round) received[copy.to] += copy.from == copy.to ? 0 : copy.elements.size();
    }
    parts = cluster.communicate(parts, {shape, DType::f32, now}, {shape, DType::f32, step.spec}, step.axes);
    now = step.spec;
  }
  for (std::int64_t rank = 0; rank < mesh.ranks(); ++rank) {
    const Floats expected = numbered(shape, region_of(to, shape, mesh, rank), weight_of(to, from, mesh, rank));
    CHECK(std::equal(expected.begin(), expected.end(), reinterpret_cast<const float*>(parts[rank].get())));
  }
  return received;
}

/// A spec of plain cuts.
Spec over(const std::vector<std::vector<std::string>>& dims, std::vector<std::string> partial = {}) {
  Spec spec{.dims = {}, .partial = std::move(partial)};
  for (const auto& axes : dims) spec.dims.push_back(axes.empty() ? std::vector<Cut>{} : std::vector<Cut>{{axes}});
  return spec;
}

/// Whether an op takes [2, size], cut over `ranks` as `dim` says, just as it lies.
bool takes_in_place(const std::string& op, const std::vector<Dim>& dims, std::int64_t ranks, const Data& attributes) {
  const Mesh mesh({{"tp", ranks}});
  Request request{.mesh = mesh, .attributes = attributes, .inputs = {}};
  for (const Dim& dim : dims) request.inputs.push_back({{2, dim.size}, {{{}, {{{"tp"}, dim.grain}}}}});
  return std::ranges::equal(
      request.inputs, shipped_op(op).infer(request).inputs,
      [&](const Operand& a, const Operand& b) { return lie_alike(a.shape, a.spec, b.spec, mesh); });
}

}  // namespace

TEST_CASE("law: every op's kernel, run rank by rank as its rule says, gives the whole result") {
  const Host host(shipped_plugins());
  for (const std::string& name : host.registry().names<Op>()) {
    const bool has_gradient = name.starts_with("embedding") || name.starts_with("elementwise") || name == "matmul" ||
                              name == "multiply" || name == "divide" || name == "exp" || name == "softplus" ||
                              name == "rsqrt" || name == "causal_convolution";
    // They count along all the images.
    const bool is_never_cut = name == "grid_positions" || name == "patch_places";
    for (const Direction direction : {Direction::forward, Direction::reverse, Direction::gradient}) {
      int cut = 0;
      for (std::uint32_t seed = 0; seed < 400; ++seed) {
        const Trial trial = try_op(host.registry().get<Op>(name), direction, seed);
        REQUIRE_MESSAGE(trial.failure.empty(),
                        name << ", direction " << int(direction) << ", seed " << seed << ": " << trial.failure);
        cut += trial.was_cut ? 1 : 0;
      }
      if (direction != Direction::gradient || has_gradient) CHECK_MESSAGE((cut > 20) != is_never_cut, name);
    }
  }
}

TEST_CASE("kernels that no shipped model runs give the values worked out by hand") {
  const std::pair<Shape, Floats> x{{2, 3}, {1, 2, 3, 4, 5, 9}};
  CHECK(results_of("reduce_sum", {x}, {{"axis", Shape{0}}})[0] == Floats{5, 7, 12});
  CHECK(near(results_of("reduce_mean", {x}, {{"axis", Shape{1}}})[0], {2, 6}));
  CHECK(results_of("reduce_max", {x}, {})[0] == Floats{9});
  CHECK(results_of("transpose", {x}, {{"perm", Shape{1, 0}}})[0] == Floats{1, 4, 2, 5, 3, 9});
  CHECK(results_of("concat", {x, {{2, 1}, {7, 8}}}, {{"axis", 1}})[0] == Floats{1, 2, 3, 7, 4, 5, 9, 8});
  CHECK(results_of("split", {{{6}, x.second}}, {{"sections", Shape{4, 2}}, {"rounds", 2}}) ==
        std::vector<Floats>{{1, 2, 4, 5}, {3, 9}});
  CHECK(results_of("matmul", {x, {{2}, {1, -1}}}, {{"trans_x", true}})[0] == Floats{-3, -3, -6});
  CHECK(results_of("divide", {x, {{2, 1}, {1, 2}}}, {})[0] == Floats{1, 2, 3, 2, 2.5, 4.5});
  const float ln3 = std::log(3.0F);
  CHECK(near(results_of("softplus", {{{4}, {0, ln3, 200, -200}}}, {})[0], {std::log(2.0F), std::log(4.0F), 200, 0}));
  CHECK(results_of("causal_convolution", {{{1, 3, 1}, {1, 2, 3}}, {{1, 2}, {10, 1}}}, {})[0] == Floats{1, 12, 23});
  CHECK(results_of("causal_convolution", {{{1, 1, 1}, {3}}, {{1, 1, 3}, {100, 10, 1}}, {{1, 2, 1}, {1, 2}}}, {}) ==
        std::vector<Floats>{{123}, {2, 3}});
  CHECK(near(results_of("softmax", {{{2, 2}, {0, 5, ln3, 5}}}, {{"axis", 0}})[0], {0.25, 0.5, 0.75, 0.5}));
  CHECK(near(results_of("cross_entropy_with_softmax", {{{2}, {0, ln3}}, {{2}, {1, 0}}}, {{"soft_label", true}})[1],
             {std::log(4.0F)}));
  const auto attended =
      results_of("flash_attention", {{{1, 2, 1, 1}, {1, 1}}, {{1, 2, 1, 1}, {0, ln3}}, {{1, 2, 1, 1}, {4, 8}}},
                 {{"causal", true}});
  CHECK(near(attended[0], {4, 7}));
  CHECK(near(attended[1], {0, std::log(4.0F)}));
}

TEST_CASE("a rule in one line") {
  const Signature signature = factors("... in, out in -> ... out", {{4, 1, 6}, {5, 6}});
  CHECK(signature.outputs[0].shape == Shape{4, 1, 5});
  CHECK(signature.inputs[0].dims[2].factor == signature.inputs[1].dims[1].factor);
  CHECK(factors("i_j->i_j", {{2, 3}}).outputs[0].dims[1].factor == Signature::never_cut);
  CHECK_REFUSED(factors("ij,jk->ik", {{2, 3}, {4, 5}}), "`j` is both 3 and 4");
  CHECK_REFUSED(factors("ij->ik", {{2, 3}}), "no input has the factor `k`");
  CHECK_REFUSED(factors("ij", {{2, 3}}), "no `->`");
}

TEST_CASE("collectives give the right values, move the least where nothing is reduced, and never more than DTensor") {
  const auto file = shared_file("spmd/redistribute.json");
  if (file.empty()) return;
  const Data cases = read_json_file(file);
  for (const Data& example : cases.as_list()) {
    INFO(example.text("id"));
    const Shape shape = example["shape"].as_ints();
    const Spec from = spec_of_placements(example["src"], shape.size());
    const Spec to = spec_of_placements(example["dst"], shape.size());
    Shape received = run_lowered(shape, from, to, numbered_mesh(example["mesh"]));
    for (std::int64_t& elements : received) elements *= example["element_bytes"].as_int();
    const Shape theirs = example["bytes_received"].as_ints();
    if (from.partial == to.partial) CHECK(received == example["min_bytes_received"].as_ints());
    CHECK(std::reduce(received.begin(), received.end()) <= std::reduce(theirs.begin(), theirs.end()));
  }
}

TEST_CASE("law: between any two specs, each collective does what its name says") {
  for (std::uint32_t seed = 0; seed < 600; ++seed) {
    INFO("seed " << seed);
    const Pick pick = seeded_pick(seed);
    const Mesh mesh({{"a", 2}, {"b", pick(2, 3)}, {"c", pick(1, 2)}});
    const Shape shape{pick(1, 8), pick(1, 6)};
    Spec from = random_spec(pick, shape, mesh);
    Spec to = random_spec(pick, shape, mesh);
    for (const Axis& axis : mesh.axes()) {
      if (std::ranges::count(cut_axes(from), axis.name) > 0 || pick(0, 1) == 0) continue;
      from.partial.push_back(axis.name);
      if (std::ranges::count(cut_axes(to), axis.name) == 0 && pick(0, 3) == 0) to.partial.push_back(axis.name);
    }
    run_lowered(shape, from, to, mesh);
  }
}

TEST_CASE("a change of spec is lowered to the usual collectives, and to a copy only where they would send too much") {
  const auto names = [](const Spec& from, const Spec& to) {
    std::string text;
    for (const Reshard& step : lower_reshard({8, 8, 8}, from, to, Mesh({{"x", 2}, {"y", 2}, {"z", 2}}))) {
      text += (text.empty() ? "" : ", ") + std::string(name_of(step.collective));
      for (const std::string& axis : step.axes) text += " " + axis;
    }
    return text;
  };
  const Spec all = over({{}, {}, {}});
  CHECK(names(all, all).empty());
  CHECK(names(all, over({{"x"}, {"y"}, {}})) == "slice");
  CHECK(names(over({{"x", "y"}, {}, {}}), over({{"x"}, {}, {}})) == "all_gather y");
  CHECK(names(over({{"x"}, {"y"}, {}}), all) == "all_gather x y");
  CHECK(names(over({{}, {}, {}}, {"x", "y"}), all) == "all_reduce x y");
  CHECK(names(over({{}, {}, {}}, {"x"}), over({{"y", "x"}, {}, {}})) == "slice, reduce_scatter x");
  CHECK(names(over({{}, {}, {}}, {"x", "y"}), over({{"x"}, {}, {}})) == "reduce_scatter x, all_reduce y");
  CHECK(names(over({{"y"}, {}, {}}, {"x"}), all) == "all_reduce x, all_gather y");
  CHECK(names(over({{}, {"z", "x"}, {}}), over({{"x"}, {"z"}, {}})) == "all_to_all x");
  // Tokens to experts that are cut over y too, and back.
  CHECK(names(over({{}, {"x"}, {"y"}}), over({{"x"}, {}, {}})) == "all_to_all x, all_gather y");
  CHECK(names(over({{"x"}, {}, {}}, {"y"}), over({{}, {"x"}, {"y"}})) == "reduce_scatter y, all_to_all x");
  // A gather over x would bring each rank a half that it then drops.
  CHECK(names(over({{"x"}, {}, {}}), over({{"y"}, {}, {}})) == "copy x");
  CHECK_REFUSED(plan_redistribution({8}, over({{"x"}}), over({{}}), Mesh({{"x", 2}, {"y", 2}}), {"y"}), "group cannot");
}

TEST_CASE("an op takes any cut whose ranges serve it") {
  const Dim heads = Dim::of_units(8, 3, "heads");
  const Dim groups = Dim::following(heads, 4, 5);
  const Data in_four{{"shape", Shape{2, 4, -1}}};
  for (const std::int64_t ranks : {2, 4}) CHECK(takes_in_place("reshape", {heads}, ranks, in_four));
  for (const std::int64_t ranks : {3, 8}) CHECK(!takes_in_place("reshape", {heads}, ranks, in_four));
  CHECK(takes_in_place("reshape", {Dim::of_units(12, 1, "heads")}, 3, {{"shape", Shape{2, 6, 2}}}));
  // Groups that follow heads overlap only where there are more ranks than groups.
  CHECK(takes_in_place("reduce_sum", {groups}, 4, {{"axis", 1}}));
  CHECK(!takes_in_place("reduce_sum", {groups}, 8, {{"axis", 1}}));

  const auto into = [](const Shape& sections, std::int64_t rounds = 1) {
    return Data{{"axis", 1}, {"sections", sections}, {"rounds", rounds}};
  };
  for (const std::int64_t ranks : {2, 3, 8}) {
    const Dim fused = Dim::fused({heads, heads, groups, groups});
    for (const Shape& sections : {Shape{24, 24, 20, 20}, Shape{24, 64}, Shape{48, 40}, Shape{24, 44, 20}})
      CHECK(takes_in_place("split", {fused}, ranks, into(sections)));
    CHECK(!takes_in_place("split", {fused}, ranks, into({12, 76})));
    CHECK(takes_in_place("split", {Dim::fused({heads, groups, groups}, 4)}, ranks, into({24, 40}, 4)));
    CHECK(takes_in_place("split", {heads}, ranks, into({16, 8}, 8)));
    CHECK(takes_in_place("concat", {heads, Dim::fused({groups, groups})}, ranks, {{"axis", 1}}));
  }
}

TEST_CASE("partial means and maxima are combined as such") {
  ProcessGroup processes;
  ThreadPool pool(1);
  Memory memory;
  Cluster cluster(Mesh({{"tp", 3}}), processes, pool, memory);
  Parts parts;
  for (const float value : {3.0F, 12.0F, -6.0F})
    *reinterpret_cast<float*>(parts.emplace_back(memory.take(4)).get()) = value;
  for (const auto& [how, expected] : {std::pair{Reduction::avg, 3.0F}, {Reduction::max, 12.0F}}) {
    for (const Block& part : cluster.communicate(parts, {{}, DType::f32, {{}, {"tp"}, how}}, {}, {"tp"}))
      CHECK(*reinterpret_cast<float*>(part.get()) == doctest::Approx(expected));
  }
}

}  // namespace shardwright::testing
