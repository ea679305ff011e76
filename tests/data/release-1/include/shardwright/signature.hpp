// An op's sharding rule as data: which factors (einsum letters) the dims of its tensors belong to.
#pragma once

#include <cstdint>
#include <shardwright/dtype.hpp>
#include <shardwright/spec.hpp>
#include <string_view>
#include <vector>

namespace shardwright {

/// Dims of one factor are cut alike. An output that lacks a cut factor is partial over its axes.
struct Signature {
  static constexpr int never_cut = -1;

  struct Use {
    int factor = never_cut;
    /// If not 0, the dim consists of this many units (heads), and only those are dealt out.
    std::int64_t units = 0;
    /// Whether ranks may share its units, as they do KV heads, when the factor is cut finer than it has units.
    bool follows = false;
  };

  struct Tensor {
    Shape shape;
    /// One for each dim.
    std::vector<Use> dims;
    /// Of an output: f32, or i64 for ids.
    DType dtype = DType::f32;
  };

  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  /// How partial outputs combine.
  Reduction reduction = Reduction::sum;
  /// The op only moves elements, so operands that are all partial may stay so.
  bool keeps_partial = false;
};

/// The signature that a line such as "ij,jk->ik" or "... in, out in -> ... out" gives these inputs.
/// Without spaces each letter is a factor. `...` is any number of leading dims, which broadcast; a factor whose
/// name starts with `_` is never cut. Throws if the shapes do not fit.
SHARDWRIGHT_API Signature factors(std::string_view rule, const std::vector<Shape>& inputs);

}  // namespace shardwright
