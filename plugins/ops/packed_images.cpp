// Images of any sizes whose patches lie end to end in one sequence. A row of `grids` has one image's frames, height and
// width. Inputs are checked where they are read; here, grids that do not fit give useless numbers and no fault.
#include <array>
#include <cmath>

#include "shapes.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::ops;

constexpr std::int64_t longest_side = 1 << 16;

struct Grid {
  std::int64_t frames;
  std::int64_t height;
  std::int64_t width;
};

/// In squares of `merge` × `merge` patches. Past the last image, each is one square.
Grid grid_at(const Array& grids, std::int64_t image, std::int64_t merge) {
  if (image >= grids.shape[0]) return {1, 1, 1};
  const std::int64_t* sizes = grids.integers().data() + 3 * image;
  const auto sound = [](std::int64_t size) { return std::clamp<std::int64_t>(size, 1, longest_side); };
  return {sound(sizes[0]), sound(sizes[1] / merge), sound(sizes[2] / merge)};
}

struct Patch {
  /// Its number in the sequence, and that of its frame's first patch.
  std::int64_t number;
  std::int64_t frame_start;
  std::int64_t row;
  std::int64_t column;
  /// Of its frame, in patches.
  std::int64_t height;
  std::int64_t width;
};

/// Squares lie row by row, and so do the patches within each.
template <class Visit>
void for_each_patch(const Array& grids, const Data& attributes, Visit visit) {
  const std::int64_t merge = attributes.integer("merge", 1);
  const std::int64_t patches = attributes.at("patches").as_int();
  for (std::int64_t image = 0, number = 0; number < patches; ++image) {
    const Grid grid = grid_at(grids, image, merge);
    const std::int64_t in_frame = grid.height * grid.width * merge * merge;
    for (std::int64_t i = 0; i / in_frame < grid.frames && number < patches; ++i, ++number) {
      const std::int64_t square = i % in_frame / (merge * merge);
      visit(Patch{number, number - i % in_frame, square / grid.width * merge + i / merge % merge,
                  square % grid.width * merge + i % merge, grid.height * merge, grid.width * merge});
    }
  }
}

void require_grids(const Shape& grids, const Data& attributes) {
  require(grids.size() == 2 && grids[1] == 3, "the grids must be rows of frames, height and width");
  require(attributes.integer("merge", 1) >= 1 && attributes.integer("merge", 1) <= 1024, "`merge` must be 1 to 1024");
}

Signature::Tensor uncut(const Shape& shape, DType dtype = DType::f32) {
  return {shape, std::vector<Signature::Use>(shape.size()), dtype};
}

/// grids → each patch's row and column [1, patches, 2], and its frame [1, patches]. With `window`, a third result tells
/// apart the squares of that many patches a side that tile each frame.
class PatchPlaces final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    require(inputs.size() == 1, "it takes one input");
    require_grids(inputs[0], attributes);
    const std::int64_t patches = attributes.at("patches").as_count();
    Signature signature{{uncut(inputs[0])}, {uncut({1, patches, 2}, DType::i64), uncut({1, patches}, DType::i64)}};
    if (attributes.has("window") && attributes["window"].as_count() > 0)
      signature.outputs.push_back(uncut({1, patches}, DType::i64));
    return signature;
  }

  void compute(const Kernel& kernel) const override {
    const std::int64_t window = kernel.attributes.integer("window", 0);
    const std::span<std::int64_t> places = kernel.outputs[0].integers();
    for_each_patch(kernel.inputs[0], kernel.attributes, [&](const Patch& patch) {
      places[2 * patch.number] = patch.row;
      places[2 * patch.number + 1] = patch.column;
      kernel.outputs[1].integers()[patch.number] = patch.frame_start;
      if (window > 0) {
        kernel.outputs[2].integers()[patch.number] =
            patch.frame_start + patch.row / window * patch.width + patch.column / window;
      }
    });
  }

  Cost cost(const Kernel& /*kernel*/) const override { return {}; }

  Example example(const Pick& pick) const override {
    return {{{pick(1, 3), 3}}, {{"patches", pick(1, 20)}, {"merge", pick(1, 2)}, {"window", pick(1, 3)}}, {{0, 5}}};
  }
};

/// A table with a row for each point of a square, and grids → [1, patches, features]. The square is stretched over each
/// frame, corner on corner, and read between its points bilinearly.
class StretchTable final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    require(inputs.size() == 2 && inputs[0].size() == 2 && inputs[0][0] > 0, "it takes a table and the grids");
    require_grids(inputs[1], attributes);
    Signature signature{{uncut(inputs[0]), uncut(inputs[1])},
                        {uncut({1, attributes.at("patches").as_count(), inputs[0][1]})}};
    signature.inputs[0].dims[1] = signature.outputs[0].dims[2] = {0};
    return signature;
  }

  void compute(const Kernel& kernel) const override {
    const auto side = static_cast<std::int64_t>(std::sqrt(static_cast<double>(kernel.inputs[0].shape[0])));
    const std::int64_t features = kernel.inputs[0].shape[1];
    const auto neighbours = [&](std::int64_t at, std::int64_t size) {
      const float point = static_cast<float>(at * (side - 1)) / static_cast<float>(std::max<std::int64_t>(size - 1, 1));
      const std::int64_t below = std::min(static_cast<std::int64_t>(point), side - 1);
      const float past = point - static_cast<float>(below);
      return std::array{std::pair(below, 1 - past), std::pair(std::min(below + 1, side - 1), past)};
    };
    std::ranges::fill(kernel.outputs[0].floats(), 0.0F);
    for_each_patch(kernel.inputs[1], kernel.attributes, [&](const Patch& patch) {
      float* out = kernel.outputs[0].floats().data() + patch.number * features;
      for (const auto& [row, row_share] : neighbours(patch.row, patch.height)) {
        for (const auto& [column, column_share] : neighbours(patch.column, patch.width)) {
          const float* point = kernel.inputs[0].floats().data() + (row * side + column) * features;
          for (std::int64_t i = 0; i < features; ++i) out[i] += row_share * column_share * point[i];
        }
      }
    });
  }

  Cost cost(const Kernel& kernel) const override {
    return {.elements = 5 * static_cast<double>(count(kernel.outputs[0].shape))};
  }

  Example example(const Pick& pick) const override {
    return {{{pick(1, 10), pick(1, 6)}, {pick(1, 3), 3}}, {{"patches", pick(1, 20)}, {"merge", pick(1, 2)}}, {{1, 5}}};
  }
};

/// ids, marks and grids → each token's time, row and column [batch, tokens, 3]. The marks are the prompt's, and are 1
/// for an image's tokens. Text counts on in all three, from one past the largest number so far.
class GridPositions final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    require(inputs.size() == 3 && inputs[0].size() == 2 && inputs[1].size() == 2 && inputs[0][0] == inputs[1][0],
            "it takes ids and marks of one batch, and the grids");
    require_grids(inputs[2], attributes);
    return {{uncut(inputs[0]), uncut(inputs[1]), uncut(inputs[2])},
            {uncut({inputs[0][0], inputs[0][1], 3}, DType::i64)}};
  }

  void compute(const Kernel& kernel) const override {
    const std::int64_t tokens = kernel.inputs[0].shape[1];
    const std::int64_t marked = kernel.inputs[1].shape[1];
    const std::int64_t merge = kernel.attributes.integer("merge", 1);
    std::int64_t images = 0;
    for (std::int64_t batch = 0; batch < kernel.inputs[0].shape[0]; ++batch) {
      const std::int64_t* marks = kernel.inputs[1].integers().data() + batch * marked;
      std::int64_t* out = kernel.outputs[0].integers().data() + batch * tokens * 3;
      std::int64_t next = 0;
      // An image starts at `start`, and `within` of its tokens have come.
      std::int64_t start = 0;
      std::int64_t within = 0;
      Grid grid{};
      for (std::int64_t token = 0; token < std::max(marked, kernel.position + tokens); ++token) {
        std::array place{next, next, next};
        if (token < marked && marks[token] == 1) {
          if (within == 0) {
            grid = grid_at(kernel.inputs[2], images++, merge);
            start = next;
          }
          const std::int64_t row = within / grid.width;
          place = {start + row / grid.height, start + row % grid.height, start + within % grid.width};
          ++within;
        } else {
          within = 0;
        }
        next = std::max(next, std::ranges::max(place) + 1);
        if (const std::int64_t own = token - kernel.position; own >= 0 && own < tokens)
          std::ranges::copy(place, out + 3 * own);
      }
    }
  }

  Cost cost(const Kernel& /*kernel*/) const override { return {}; }

  Example example(const Pick& pick) const override {
    const std::int64_t batch = pick(1, 3);
    return {
        {{batch, pick(1, 6)}, {batch, pick(1, 6)}, {pick(1, 3), 3}}, {{"merge", pick(1, 2)}}, {{0, 9}, {1, 2}, {2, 5}}};
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("packed_images", registry) {
  registry.add<PatchPlaces>("patch_places");
  registry.add<StretchTable>("stretch_table");
  registry.add<GridPositions>("grid_positions");
}
