// Chooses a checkpoint's naming, finds the config that it needs, and applies it.
#pragma once

#include <algorithm>
#include <shardwright/registry.hpp>

#include "formats/training_state.hpp"
#include "transfer/convert.hpp"

namespace shardwright {

/// As a naming's name, this leaves the tensors as the trainer stored them.
inline constexpr std::string_view stored_names = "stored";

struct Translation {
  /// Empty if none fits.
  std::string naming;
  /// False if the tensors still have the trainer's names.
  bool is_applied = false;
  /// The naming does more than fold ties and trim padding.
  bool renames = false;
  /// Null unless the config came from the stored arguments.
  Data derived_config;
  /// The names that the tensors had.
  std::set<std::string> spellings;
  /// Why a naming that the format calls for cannot be applied.
  std::string refusal;
  std::vector<std::string> notes;
};

/// `chosen` is a naming's name or null. `config` may be null, and then `spare_config` serves if none can be derived.
Translation translate(const Registry& registry, const Data& chosen, const Data& config,
                      const std::function<Data()>& spare_config, Checkpoint& checkpoint, TrainingState& state);

/// What torch calls the dtype of the largest tensor.
template <class Tensors>
std::string torch_dtype_of(const Tensors& tensors) {
  const auto largest = std::ranges::max_element(tensors, {}, [](const auto& tensor) { return count(tensor.shape); });
  return torch_name(largest == tensors.end() ? DType::f32 : largest->dtype);
}

}  // namespace shardwright
