// The recurrence of Mamba-2. Each head has a memory [width, size], which decays and takes in each token:
//   memory = exp(step × rate) × memory + step × x ⊗ write,    y = memory · read + skip × x
#pragma once

#include <algorithm>
#include <cmath>
#include <shardwright/plugin.hpp>

namespace example {
using namespace shardwright;

/// x, step, rate, write, read, skip, memory → y, the memory after the last token.
class Scan final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& /*attributes*/) const override {
    Signature rule = factors("b _t _x, b _t h, h, b _t _g, b _t _g, h, b h _w _n -> b _t _x, b h _w _n", inputs);
    const Shape& memory = inputs[6];
    const std::int64_t heads = memory[1];
    const std::int64_t groups = inputs[3][2] / memory[3];
    if (inputs[0][2] != heads * memory[2] || groups == 0 || groups * memory[3] != inputs[3][2] || heads % groups != 0)
      throw Error("the operands do not consist of whole groups of heads");
    // All are cut between heads. A rank holds the groups that its heads write and read with, as for KV heads.
    const Signature::Use head{rule.inputs[2].dims[0].factor, heads};
    for (const int i : {0, 1, 2, 5}) rule.inputs[i].dims.back() = head;
    rule.outputs[0].dims[2] = rule.inputs[6].dims[1] = rule.outputs[1].dims[1] = head;
    rule.inputs[3].dims[2] = rule.inputs[4].dims[2] = {head.factor, groups, true};
    return rule;
  }

  void compute(const Kernel& kernel) const override {
    const auto in = [&](std::size_t i) { return kernel.inputs[i].floats(); };
    const Array& memories = kernel.outputs[1];
    const Array& groups = kernel.inputs[3];
    const std::int64_t tokens = groups.shape[1];
    const std::int64_t heads = memories.shape[1];
    const std::int64_t width = memories.shape[2];
    const std::int64_t size = memories.shape[3];
    const std::int64_t heads_in_group = memories.global_shape[1] * size / groups.global_shape[2];
    const std::vector<std::int64_t> numbers = memories.indices(1);
    std::ranges::copy(in(6), memories.floats().begin());
    for (std::int64_t row = 0; row < memories.shape[0] * tokens; ++row) {
      for (std::int64_t h = 0; h < heads; ++h) {
        const float step = in(1)[row * heads + h];
        const float decay = std::exp(step * in(2)[h]);
        const auto group = row * groups.shape[2] + local_index(groups.region[2], numbers[h] / heads_in_group * size);
        for (std::int64_t w = 0; w < width; ++w) {
          const float x = in(0)[(row * heads + h) * width + w];
          float* memory = &memories.floats()[((row / tokens * heads + h) * width + w) * size];
          float y = in(5)[h] * x;
          for (std::int64_t n = 0; n < size; ++n) {
            memory[n] = decay * memory[n] + step * x * in(3)[group + n];
            y += memory[n] * in(4)[group + n];
          }
          kernel.outputs[0].floats()[(row * heads + h) * width + w] = y;
        }
      }
    }
  }

  Example example(const Pick& pick) const override {
    const std::int64_t groups = pick(1, 3);
    const Shape memory{pick(1, 3), groups * pick(1, 3), pick(1, 3), pick(1, 3)};
    const auto rows = [&, tokens = pick(1, 4)](std::int64_t width) { return Shape{memory[0], tokens, width}; };
    const Shape each_head{memory[1]};
    const Shape each_group = rows(groups * memory[3]);
    return {{rows(memory[1] * memory[2]), rows(memory[1]), each_head, each_group, each_group, each_head, memory}};
  }
};

}  // namespace example
