// Ops on images and other grids: the windows of a convolution, and resizing.
#include <array>
#include <cmath>
#include <shardwright/checked.hpp>

#include "shapes.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::ops;

/// An attribute with a number for each dim of the grid, or one for all.
Shape for_each_dim(const Data& numbers, std::size_t dims, std::int64_t least) {
  Shape each = numbers.is_list() ? numbers.as_ints() : Shape(dims, numbers.is_null() ? least : numbers.as_int());
  require(each.size() == dims, "an attribute must have one number, or one for each dim of the grid");
  require(std::ranges::all_of(each, [&](std::int64_t one) { return one >= least && one <= 1 << 24; }),
          "a size, a stride or a padding is out of range");
  return each;
}

/// Where a convolution's filter is laid on its input.
struct Windows {
  bool channels_last;
  Shape grid;
  Shape kernel;
  Shape stride;
  Shape padding;
  /// How many there are along each dim.
  Shape counts;

  Windows(const Shape& input, const Data& attributes) : channels_last(attributes.flag("channels_last")) {
    require(input.size() >= 3, "the input needs a batch, channels and at least one more dim");
    grid.assign(input.begin() + (channels_last ? 1 : 2), input.end() - (channels_last ? 1 : 0));
    kernel = for_each_dim(attributes.at("kernel"), grid.size(), 1);
    stride = attributes.has("stride") ? for_each_dim(attributes["stride"], grid.size(), 1) : kernel;
    padding = for_each_dim(attributes["padding"], grid.size(), 0);
    for (std::size_t d = 0; d < grid.size(); ++d) {
      require(grid[d] + 2 * padding[d] >= kernel[d], "the input is smaller than the kernel");
      counts.push_back((grid[d] + 2 * padding[d] - kernel[d]) / stride[d] + 1);
    }
  }

  /// The point of the grid under one tap of a window, or -1 in the padding. All three count in row-major order.
  std::int64_t point(std::int64_t window, std::int64_t tap) const {
    std::int64_t flat = 0;
    std::int64_t step = 1;
    for (std::size_t d = grid.size(); d-- > 0; window /= counts[d], tap /= kernel[d], step *= grid[d]) {
      const std::int64_t at = window % counts[d] * stride[d] + tap % kernel[d] - padding[d];
      if (at < 0 || at >= grid[d]) return -1;
      flat += at * step;
    }
    return flat;
  }
};

/// [batch, channels, grid...] → [batch, windows, channels × taps], whose product with the filters is a convolution.
class Unfold final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    require(inputs.size() == 1, "it takes one input");
    const Shape& shape = inputs[0];
    const Windows windows(shape, attributes);
    const std::int64_t channels = windows.channels_last ? shape.back() : shape[1];
    Signature::Tensor in{shape, std::vector<Signature::Use>(shape.size())};
    Signature::Tensor out{{shape[0], count(windows.counts), checked_multiply(channels, count(windows.kernel))},
                          {{0}, {}, {}}};
    in.dims[0] = {0};
    if (windows.channels_last) in.dims.back() = out.dims.back() = {1, channels};
    return {{in}, {out}};
  }

  void compute(const Kernel& kernel) const override {
    const Array& in = kernel.inputs[0];
    const Shape& shape = kernel.outputs[0].shape;
    const Windows windows(in.shape, kernel.attributes);
    const std::int64_t taps = count(windows.kernel);
    const std::int64_t points = count(windows.grid);
    const std::int64_t channels = shape[2] / taps;
    const std::int64_t point_step = windows.channels_last ? channels : 1;
    const std::int64_t channel_step = windows.channels_last ? 1 : points;
    for_rows(kernel, shape[0] * shape[1], shape[2], [&](std::int64_t row) {
      const float* from = in.floats().data() + row / shape[1] * channels * points;
      float* to = kernel.outputs[0].floats().data() + row * shape[2];
      for (std::int64_t tap = 0; tap < taps; ++tap) {
        const std::int64_t point = windows.point(row % shape[1], tap);
        for (std::int64_t c = 0; c < channels; ++c)
          to[c * taps + tap] = point < 0 ? 0 : from[point * point_step + c * channel_step];
      }
    });
  }

  /// Trainers do it inside the convolution's kernel.
  Cost cost(const Kernel& /*kernel*/) const override { return {}; }

  Example example(const Pick& pick) const override {
    Shape shape{pick(1, 3), pick(3, 6), pick(3, 6)};
    if (pick(0, 1) == 1) shape.push_back(pick(3, 6));
    return {
        {shape},
        {{"kernel", pick(1, 3)}, {"stride", pick(1, 3)}, {"padding", pick(0, 1)}, {"channels_last", pick(0, 1) == 1}}};
  }
};

struct Tap {
  std::int64_t index;
  float weight;
};

/// The four old points that make up each new one. Points are the centres of their cells, and the edges repeat.
std::vector<std::array<Tap, 4>> cubic_taps(std::int64_t old_size, std::int64_t new_size) {
  // Keys' cubic, with the parameter that torch and OpenCV give it.
  const auto weight = [](double d) {
    constexpr double a = -0.75;
    return static_cast<float>(d <= 1 ? ((a + 2) * d - (a + 3)) * d * d + 1 : a * (((d - 5) * d + 8) * d - 4));
  };
  std::vector<std::array<Tap, 4>> all(static_cast<std::size_t>(new_size));
  for (std::int64_t i = 0; i < new_size; ++i) {
    const double at =
        (static_cast<double>(i) + 0.5) * static_cast<double>(old_size) / static_cast<double>(new_size) - 0.5;
    auto index = static_cast<std::int64_t>(std::floor(at)) - 1;
    for (Tap& tap : all[i]) {
      tap = {std::clamp<std::int64_t>(index, 0, old_size - 1), weight(std::abs(at - static_cast<double>(index)))};
      ++index;
    }
  }
  return all;
}

/// [batch, height, width, channels] → the same with the height and width in `size`.
class ResizeBicubic final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    Signature signature = factors("b _h _w c -> b _h _w c", inputs);
    require(inputs[0][1] > 0 && inputs[0][2] > 0, "the grid is empty");
    std::ranges::copy(for_each_dim(attributes.at("size"), 2, 1), signature.outputs[0].shape.begin() + 1);
    return signature;
  }

  void compute(const Kernel& kernel) const override {
    const Shape& from = kernel.inputs[0].shape;
    const Shape& to = kernel.outputs[0].shape;
    const auto rows = cubic_taps(from[1], to[1]);
    const auto columns = cubic_taps(from[2], to[2]);
    for_rows(kernel, to[0] * to[1] * to[2], to[3], [&](std::int64_t point) {
      float* out = kernel.outputs[0].floats().data() + point * to[3];
      std::fill_n(out, to[3], 0.0F);
      for (const Tap& row : rows[point / to[2] % to[1]]) {
        for (const Tap& column : columns[point % to[2]]) {
          const std::int64_t old = (point / (to[1] * to[2]) * from[1] + row.index) * from[2] + column.index;
          const float* in = kernel.inputs[0].floats().data() + old * to[3];
          for (std::int64_t c = 0; c < to[3]; ++c) out[c] += row.weight * column.weight * in[c];
        }
      }
    });
  }

  Example example(const Pick& pick) const override {
    return {{random_shape(pick, 4, 4)}, {{"size", random_shape(pick, 2, 2)}}};
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("grid", registry) {
  registry.add<Unfold>("unfold");
  registry.add<ResizeBicubic>("resize_bicubic");
}
