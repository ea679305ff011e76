// Carrying a partial sum through an op that is linear in it, so that one later reduction serves several results.
#pragma once

#include <algorithm>
#include <shardwright/op.hpp>
#include <shardwright/text.hpp>

namespace shardwright::ops {

/// Leaves the input `operand` partial, and so the result, over each axis that cuts none of the op's inputs.
inline Inference keeping_partial(Inference inference, const Request& request, std::size_t operand) {
  if (request.direction != Direction::forward || request.inputs[operand].spec.reduction != Reduction::sum)
    return inference;
  std::vector<std::string>& partial = inference.outputs[0].spec.partial;
  for (const std::string& axis : request.inputs[operand].spec.partial) {
    const auto is_cut = [&](const Operand& input) { return contains(cut_axes(input.spec), axis); };
    if (std::ranges::any_of(inference.inputs, is_cut)) continue;
    inference.inputs[operand].spec.partial.push_back(axis);
    partial.insert(std::ranges::upper_bound(partial, axis), axis);
  }
  return inference;
}

}  // namespace shardwright::ops
