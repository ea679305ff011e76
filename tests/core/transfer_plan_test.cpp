#include <algorithm>
#include <numeric>
#include <shardwright/files.hpp>
#include <shardwright/transfer.hpp>

#include "random_specs.hpp"
#include "support.hpp"

namespace shardwright::testing {
namespace {

Plan plan_with(Mesh mesh, std::vector<PlannedTensor> tensors) {
  Plan made;
  made.mesh = std::move(mesh);
  made.tensors = std::move(tensors);
  return made;
}

/// Any layout of three tensors: cut, on some stages, and perhaps dealt out as an expert is.
Plan random_layout(const Pick& pick, const std::vector<Shape>& shapes) {
  const Mesh stage({{"dp", pick(1, 2)}, {"ep", pick(1, 2)}, {"tp", pick(1, 4)}});
  std::vector<Axis> axes = stage.axes();
  axes.push_back({"pp", pick(1, 2)});
  Plan layout = plan_with(Mesh(axes), {});
  for (const Shape& shape : shapes) {
    const bool is_expert = pick(0, 3) == 0;
    const Mesh cutting = is_expert ? Mesh({{"tp", stage.size("tp")}}) : stage;
    layout.tensors.push_back({"t" + std::to_string(layout.tensors.size()),
                              DType::f32,
                              shape,
                              random_spec(pick, shape, cutting),
                              {pick(0, layout.mesh.size("pp") - 1)},
                              is_expert ? Member{pick(0, 2), 3, {"ep"}} : Member{}});
    if (layout.mesh.size("pp") == 2 && pick(0, 3) == 0) layout.tensors.back().stages = {0, 1};
  }
  return layout;
}

/// A rank's dense shard of a tensor whose elements are their own flat indices.
struct NumberedShard {
  Shape shape;
  Shape elements;

  NumberedShard(const Plan& layout, const PlannedTensor& tensor, std::int64_t rank) {
    if (const std::optional<Region> region = layout.region(tensor, rank)) {
      shape = shape_of(*region);
      elements = flat_indices(tensor.shape, *region);
    }
  }

  /// The places in `elements` that `shard[box]` would take in numpy.
  Shape places(const Transfer::Box& box) const {
    REQUIRE(box.size() == shape.size());
    Region region;
    for (std::size_t d = 0; d < box.size(); ++d) {
      REQUIRE((0 <= box[d].begin && box[d].begin < box[d].end && box[d].end <= shape[d]));
      region.push_back({box[d]});
    }
    return flat_indices(shape, region);
  }
};

}  // namespace

TEST_CASE("law: a transfer's copies turn one layout into another, and send only what a rank wants and lacks") {
  for (std::uint32_t seed = 0; seed < 300; ++seed) {
    INFO("seed " << seed);
    const Pick pick = seeded_pick(seed);
    std::vector<Shape> shapes(3);
    for (Shape& shape : shapes) {
      for (std::int64_t d = pick(0, 3); d > 0; --d) shape.push_back(pick(0, 8));
    }
    const Plan source = random_layout(pick, shapes);
    const Plan target = random_layout(pick, shapes);
    Shape beside(target.mesh.ranks(), -1);
    for (std::int64_t& rank : beside) rank = seed % 2 == 0 ? -1 : pick(-1, source.mesh.ranks() - 1);
    const Transfer transfer = plan_transfer(source, target, seed % 2 == 0 ? Shape{} : beside);

    for (std::size_t t = 0; t < shapes.size(); ++t) {
      for (std::int64_t rank = 0; rank < target.mesh.ranks(); ++rank) {
        const NumberedShard wanted(target, target.tensors[t], rank);
        Shape got(wanted.elements.size(), -1);
        std::int64_t written = 0;
        std::int64_t sent = 0;
        for (const Transfer::Copy& copy : transfer.copies) {
          if (copy.tensor != target.tensors[t].name || copy.target_rank != rank) continue;
          const NumberedShard held(source, source.tensors[t], copy.source_rank);
          const Shape from = held.places(copy.source_box);
          const Shape to = wanted.places(copy.target_box);
          REQUIRE(std::ranges::equal(copy.source_box, copy.target_box, {}, &Range::size, &Range::size));
          for (std::size_t i = 0; i < from.size(); ++i) got.at(to[i]) = held.elements.at(from[i]);
          written += std::ssize(to);
          sent += copy.source_rank == beside[rank] ? 0 : std::ssize(to);
        }
        const Shape near = beside[rank] < 0 ? Shape{} : NumberedShard(source, source.tensors[t], beside[rank]).elements;
        REQUIRE(got == wanted.elements);
        REQUIRE(written == std::ssize(got));
        REQUIRE(sent == std::ranges::count_if(got, [&](std::int64_t i) { return std::ranges::count(near, i) == 0; }));
      }
    }
  }
}

TEST_CASE("a transfer is plain data, in the indices of each shard") {
  const Plan rows = plan_with(Mesh({{"fsdp", 2}}), {{"w", DType::f32, {4, 6}, {{{{{"fsdp"}}}, {}}}, {0}}});
  const Plan columns = plan_with(Mesh({{"tp", 2}}), {{"w", DType::bf16, {4, 6}, {{{}, {{{"tp"}}}}}, {0}}});
  const Data copies = to_data(plan_transfer(rows, columns));
  CHECK(copies.as_list().size() == 4);
  CHECK(std::ranges::count(copies.as_list(), parse_json(R"({"tensor": "w",
      "source_rank": 1, "source_box": [[0, 2], [3, 6]], "target_rank": 1, "target_box": [[2, 4], [0, 3]]})",
                                                        "")) == 1);

  // Pieces that lie apart in the tensor, but together in both shards, are one copy.
  const Cut fused{{"tp"}, {std::vector<Part>(3)}};
  const Plan qkv = plan_with(Mesh({{"tp", 2}}), {{"w", DType::f32, {12}, {{{fused}}}, {0}}});
  CHECK(plan_transfer(qkv, qkv).copies ==
        std::vector<Transfer::Copy>{{"w", 0, {{0, 6}}, 0, {{0, 6}}}, {"w", 1, {{0, 6}}, 1, {{0, 6}}}});
}

TEST_CASE("replicas share the sending of a transfer") {
  Plan replicas = plan_with(Mesh({{"dp", 4}}), {});
  Plan halves = plan_with(Mesh({{"tp", 2}}), {});
  for (int t = 0; t < 6; ++t) {
    replicas.tensors.push_back({std::to_string(t), DType::f32, {10}, Spec::replicated(1), {0}});
    halves.tensors.push_back({std::to_string(t), DType::f32, {10}, {{{{{"tp"}}}}}, {0}});
  }
  Shape sent(4);
  for (const Transfer::Copy& copy : plan_transfer(replicas, halves).copies)
    sent.at(copy.source_rank) += copy.source_box[0].size();
  CHECK(sent == Shape{15, 15, 15, 15});
}

TEST_CASE("a transfer goes through patches, and its sides are plain data") {
  // The target has the source's matrix transposed, in every second column of one place of a stack.
  const TransferSide source = side_of(plan_with({}, {{"w", DType::f32, {3, 2}, Spec::replicated(2), {0}}}));
  TransferSide target = side_of(plan_with({}, {{"stack", DType::f32, {2, 2, 6}, Spec::replicated(3), {0}}}));
  target.tensors[0].patches = {{"w", {3, 2}, {{1, 1}, {0, 2, 1, 1, 0}, {1, 3, 2, 0, 0}}}};
  const Data expected = parse_json(R"({"copies": [{"tensor": "stack", "source_rank": 0, "source_box": [[0, 3], [0, 2]],
      "target_rank": 0, "target_box": [[1, 2], [0, 2], [1, 6, 2]], "source_tensor": "w", "order": [1, 0]}],
      "zeros": [], "dropped": [], "kept": []})",
                                   "");
  CHECK(to_table(plan_transfer(source, target)) == expected);
  CHECK(to_table(plan_transfer(side_from(to_data(source)), side_from(to_data(target)))) == expected);
}

TEST_CASE("a transfer between two models is refused") {
  const auto one = [](const char* name, std::int64_t size, Shape stages = {0}) {
    return plan_with({}, {{name, DType::f32, {size}, Spec::replicated(1), std::move(stages)}});
  };
  CHECK_REFUSED(plan_transfer(one("a", 4), one("b", 4)), "the source has no such tensor");
  CHECK_REFUSED(plan_transfer(one("a", 4), one("a", 5)), "it is [4] in the source and [5] in the target");
  CHECK_REFUSED(plan_transfer(one("a", 4, {}), one("a", 4)), "no rank of the source holds");
  CHECK_REFUSED(plan_transfer(one("a", 4), one("a", 4), {1}), "colocated");
  CHECK_REFUSED(plan_transfer(one("a", 4), one("a", 4), {0, 0}), "colocated");
}

}  // namespace shardwright::testing
