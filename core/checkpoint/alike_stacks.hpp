// Nearly all of a large mixture's tensors are its experts', and those are alike. What depends only on names, shapes and
// dtypes is worked out for the first expert of each stack, and holds for the others.
#pragma once

#include <shardwright/state_dict.hpp>
#include <span>
#include <string>
#include <vector>

#include "model/assembler.hpp"

namespace shardwright {

/// The tensors PATH.0.*, PATH.1.* and so on, whose names differ only in that number, and whose shapes and dtypes do
/// not. It points into a state dict.
struct AlikeStack {
  std::string path;
  std::size_t members = 0;
  /// Member by member, and each member's by name.
  std::vector<const StateDict::Tensor*> tensors{};

  std::span<const StateDict::Tensor* const> member(std::size_t number) const {
    const std::size_t each = tensors.size() / members;
    return std::span(tensors).subspan(number * each, each);
  }
};

/// Those that lie inside a numbered block. Names alone decide, so a family may not take each for a stack.
std::vector<AlikeStack> alike_stacks(const StateDict& state);

StackSizes sizes_of(const std::vector<AlikeStack>& stacks);

/// The model's tensors, without those of each stack's later members.
StateDict abridged(const StateDict& state, const std::vector<AlikeStack>& stacks);

}  // namespace shardwright
