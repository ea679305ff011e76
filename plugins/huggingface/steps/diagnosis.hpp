// The likely cause of a difference between two checkpoints' tensors. It streams them, keeping a number for each row
// and column.
#pragma once

#include <shardwright/model_library.hpp>

namespace shardwright::huggingface {

/// Tensors of one module are judged together, since fused parts that
/// were taken apart wrongly end up in each other.
std::vector<std::string> likely_causes(const std::vector<Mismatch>& mismatches, Work& work);

}  // namespace shardwright::huggingface
