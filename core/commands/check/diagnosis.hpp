// The likely cause of a difference between two checkpoints' tensors. It streams them, keeping a number for each row
// and column.
#pragma once

#include <shardwright/format.hpp>
#include <shardwright/source.hpp>

#include "base/work.hpp"

namespace shardwright {

/// Two tensors of one name that are not equal.
struct Mismatch {
  struct Side {
    const StoredTensor* tensor;
    const Source* source;
  };

  Side ours;
  Side theirs;
  /// Swapped halves look the same whether they were two ranks or two parts, so only the name can tell.
  bool is_fused = false;
};

/// One for each mismatch; empty where none fits. Tensors of one module are judged together, since fused parts that
/// were taken apart wrongly end up in each other.
std::vector<std::string> likely_causes(const std::vector<Mismatch>& mismatches, Work& work);

}  // namespace shardwright
