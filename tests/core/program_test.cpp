#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/parse.hpp"
#include "execute/cluster.hpp"
#include "execute/op_trial.hpp"
#include "placements.hpp"
#include "support.hpp"

namespace shardwright::testing {
namespace {

using Floats = std::vector<float>;

/// An op's results on one rank, for float inputs.
std::vector<Floats> results_of(const std::string& name, std::vector<std::pair<Shape, Floats>> inputs,
                               const Data& attributes) {
  static const Host host(shipped_plugins());
  const auto& op = host.registry().get<Op>(name);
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

Shape bytes_received(const Redistribution& plan, const Mesh& mesh, std::int64_t element_bytes) {
  Shape bytes(mesh.ranks());
  for (const auto* round : {&plan.collect, &plan.spread}) {
    for (const auto& copy : *round) bytes[copy.to] += copy.from == copy.to ? 0 : copy.elements.size() * element_bytes;
  }
  return bytes;
}

/// Each element is its own flat index, times the sum of 2^coordinate over the terms that make it up.
Floats numbered(const Shape& shape, const Region& region, float weight) {
  Shape flat{0};
  for (std::size_t d = 0; d < shape.size(); ++d) {
    Shape longer;
    for (const std::int64_t outer : flat) {
      for (const Range& range : region[d]) {
        for (std::int64_t i = range.begin; i < range.end; ++i) longer.push_back(outer * shape[d] + i);
      }
    }
    flat = longer;
  }
  Floats values;
  for (const std::int64_t index : flat) values.push_back(static_cast<float>(index) * weight);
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

}  // namespace

TEST_CASE("law: every op's kernel, run rank by rank as its rule says, gives the whole result") {
  const Host host(shipped_plugins());
  for (const std::string& name : host.registry().names<Op>()) {
    const bool has_gradient = name.starts_with("embedding") || name.starts_with("elementwise") || name == "matmul" ||
                              name == "multiply" || name == "divide";
    for (const Direction direction : {Direction::forward, Direction::reverse, Direction::gradient}) {
      int cut = 0;
      for (std::uint32_t seed = 0; seed < 400; ++seed) {
        const Trial trial = try_op(host.registry().get<Op>(name), direction, seed);
        REQUIRE_MESSAGE(trial.failure.empty(),
                        name << ", direction " << int(direction) << ", seed " << seed << ": " << trial.failure);
        cut += trial.was_cut ? 1 : 0;
      }
      if (direction != Direction::gradient || has_gradient) CHECK_MESSAGE(cut > 20, name);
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

TEST_CASE(
    "redistribution gives the right values, moves the least where nothing is reduced, and never more than DTensor") {
  const auto file = shared_file("spmd/redistribute.json");
  if (file.empty()) return;
  const Data cases = read_json_file(file);
  Team team;
  ThreadPool pool(3);
  Memory memory;
  for (const Data& example : cases.as_list()) {
    INFO(example.text("id"));
    const Shape shape = example["shape"].as_ints();
    const Mesh mesh = numbered_mesh(example["mesh"]);
    const Spec from = spec_of_placements(example["src"], shape.size());
    const Spec to = spec_of_placements(example["dst"], shape.size());
    const Shape received =
        bytes_received(plan_redistribution(shape, from, to, mesh), mesh, example["element_bytes"].as_int());
    const Shape theirs = example["bytes_received"].as_ints();
    if (from.partial == to.partial) CHECK(received == example["min_bytes_received"].as_ints());
    CHECK(std::reduce(received.begin(), received.end()) <= std::reduce(theirs.begin(), theirs.end()));

    Parts parts;
    for (std::int64_t rank = 0; rank < mesh.ranks(); ++rank) {
      const Floats values = numbered(shape, region_of(from, shape, mesh, rank), weight_of(from, from, mesh, rank));
      std::ranges::copy(values,
                        reinterpret_cast<float*>(parts.emplace_back(memory.take(4 * std::ssize(values))).get()));
    }
    const Parts moved =
        Cluster(mesh, team, pool, memory).move(parts, {shape, DType::f32, from}, {shape, DType::f32, to});
    for (std::int64_t rank = 0; rank < mesh.ranks(); ++rank) {
      const Floats expected = numbered(shape, region_of(to, shape, mesh, rank), weight_of(to, from, mesh, rank));
      CHECK(std::equal(expected.begin(), expected.end(), reinterpret_cast<const float*>(moved[rank].get())));
    }
  }
}

TEST_CASE("partial means and maxima are combined as such") {
  Team team;
  ThreadPool pool(1);
  Memory memory;
  Cluster cluster(Mesh({{"tp", 3}}), team, pool, memory);
  Parts parts;
  for (const float value : {3.0F, 12.0F, -6.0F})
    *reinterpret_cast<float*>(parts.emplace_back(memory.take(4)).get()) = value;
  for (const auto& [how, expected] : {std::pair{Reduction::avg, 3.0F}, {Reduction::max, 12.0F}}) {
    for (const Block& part : cluster.move(parts, {{}, DType::f32, {{}, {"tp"}, how}}, {}))
      CHECK(*reinterpret_cast<float*>(part.get()) == doctest::Approx(expected));
  }
}

}  // namespace shardwright::testing
