// Sources that only rearrange others can say how. So the steps that write a tensor also tell a transfer where each of
// its elements comes from.
#pragma once

#include <memory>
#include <optional>
#include <shardwright/source.hpp>
#include <shardwright/transfer.hpp>

namespace shardwright {

/// Nothing if the values are computed. An empty list if they are constants.
using Patches = std::optional<std::vector<Patch>>;

class PatchedSource : public Source {
 public:
  /// `shape` is its tensor's.
  virtual Patches patches(const Shape& shape) const = 0;
};

Patches patches_of(const Source* source, const Shape& shape);

/// Stands for a logical tensor, and reads as zeros.
std::shared_ptr<const Source> logical_source(std::string name);
/// `values`, which hold nothing of the model.
std::shared_ptr<const Source> as_constant(std::shared_ptr<const Source> values);
/// `values`, which are `function` of each element `x` of `argument`.
std::shared_ptr<const Source> as_function(std::shared_ptr<const Source> values, std::string function,
                                          std::shared_ptr<const Source> argument);

}  // namespace shardwright
