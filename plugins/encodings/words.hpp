// GPTQ's and AWQ's tensors: small integers packed into 32-bit words, with a scale and a zero for each group of inputs.
#pragma once

#include <shardwright/encoding.hpp>

namespace shardwright::encodings {

/// How one weight is stored. It travels in `Packing::attributes`.
struct Words {
  static constexpr std::int64_t all_inputs = -1;

  std::int64_t bits = 4;
  /// Inputs in a group, or `all_inputs`.
  std::int64_t group = 128;
  /// AWQ's words run along the outputs, in an order of their own. GPTQ's run along the inputs.
  bool is_awq = false;
  bool stores_zeros_less_one = false;
  bool is_reordered = false;
  /// Whether a `g_idx` is written even if the inputs keep their order.
  bool has_index = false;

  bool operator==(const Words&) const = default;
};

/// `words`, with the bits and the group that `settings` give instead.
Words overridden(Words words, const Data& settings);

/// The weight that a `qweight` holds. Its shape is `packed_as`'s to say.
std::optional<TensorHeader> weight_in_words(const TensorHeader& stored);
/// The tensors are the values, the zeros and the scales, and then `g_idx` if there is one.
Packing packed_as(const Words& words, const TensorHeader& weight, const Encoding::Find& stored);
void decode_words(const Packing& packing, const std::vector<Array>& packed, const Array& weight);

}  // namespace shardwright::encodings
