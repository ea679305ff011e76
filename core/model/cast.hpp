// The mutator behind --dtype.
#pragma once

#include <shardwright/mutator.hpp>

namespace shardwright {

/// Options: `dtype`, and `match` to cast only some tensors. Only f32, bf16 and f16 tensors change, and no
/// quantised weight or its scales. A tensor that keeps its precision is rounded only by a `match` that selects no
/// others.
class Cast final : public Mutator {
 public:
  explicit Cast(const Data& options);

 private:
  bool chooses(const std::string& path, const Parameter& parameter) const;
  NodePtr visit_module(const std::string& path, const std::shared_ptr<Module>& node) override;
  NodePtr visit_parameter(const std::string& path, const std::shared_ptr<Parameter>& node) override;

  DType dtype_;
  std::string match_;
  bool is_first_ = true;
  bool names_precise_ = false;
};

/// A list of mutators that casts the whole model.
Data cast_to(const Data& dtype);

/// Reads f32, bf16 or f16, however it is spelled.
DType float_dtype_from(const Data& name);

}  // namespace shardwright
