// Writing any of the shipped packings. Where a code or a scale goes follows from the packing's own dims.
#pragma once

#include <optional>
#include <shardwright/encoding.hpp>

#include "scales.hpp"

namespace shardwright::encodings {

/// What a packing's dims do not say. The values are its first tensor.
struct Recipe {
  Arithmetic arithmetic;
  /// The numbers of the packing's tensors.
  std::size_t scales = 1;
  std::optional<std::size_t> zeros{};
  std::optional<std::size_t> global_scale{};
  /// It holds the weight's shape.
  std::optional<std::size_t> shape{};
  /// It holds each input's group.
  std::optional<std::size_t> groups{};
  /// The inputs in a group, where the scales' dims do not show it. 0 if they do.
  std::int64_t group_size = 0;
  /// Whether a word holds outputs 0, 2, 4, 6, 1, 3, 5, 7.
  bool is_interleaved = false;
};

/// For a weight of `rank` dims.
Rounding rounding_of(const Recipe& recipe, const Packing& packing, std::size_t rank);
Packer packer_for(const Recipe& recipe, const Packing& packing, std::size_t rank);

}  // namespace shardwright::encodings
