// The mutator behind --dtype.
#pragma once

#include <shardwright/mutator.hpp>

namespace shardwright {

/// Options: `dtype`, and `match` to cast only some tensors. Only f32, bf16 and f16 tensors change, and no
/// quantised weight or its scales.
class Cast final : public Mutator {
 public:
  explicit Cast(const Data& options);

 private:
  NodePtr visit_parameter(const std::string& path, const std::shared_ptr<Parameter>& node) override;

  DType dtype_;
  std::string match_;
};

/// Reads f32, bf16 or f16, however it is spelled.
DType float_dtype_from(const Data& name);

}  // namespace shardwright
