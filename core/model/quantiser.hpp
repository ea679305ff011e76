// Plain weights as packed tensors, which are computed as they are read.
#pragma once

#include "model/encoded.hpp"

namespace shardwright {

/// A plain weight, and how it is to be stored.
struct Quantisable {
  /// In f32, bf16 or f16: the dtype that the quantiser would have loaded it in.
  std::shared_ptr<const Parameter> plain;
  /// Its tensors give the names, dtypes and shapes. Those for activations also give their values.
  std::shared_ptr<const Encoded> form;
};

/// For each weight, its packed tensors. Weights may share a scale, so give all of a model's at once. Throws, before any
/// value is read, for a packing that its encoding cannot write.
std::vector<std::vector<std::shared_ptr<Parameter>>> quantise(const std::vector<Quantisable>& weights);

}  // namespace shardwright
