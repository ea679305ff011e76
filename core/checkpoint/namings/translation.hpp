// Chooses a checkpoint's naming, finds the config that it needs, and applies it.
#pragma once

#include <algorithm>
#include <shardwright/registry.hpp>

#include "checkpoint/training_state.hpp"
#include "transfer/convert.hpp"

namespace shardwright {

/// As a naming's name, this leaves the tensors as the trainer stored them.
inline constexpr std::string_view stored_names = "stored";

struct Translation {
  /// Empty if none fits.
  std::string naming;
  /// False if the tensors still have the trainer's names.
  bool is_applied = false;
  /// The naming does more than find tied and padded tensors.
  bool renames = false;
  /// Null unless the stored arguments gave the config, or some of its keys. It is then the whole config.
  Data derived_config;
  /// There was no config but that one.
  bool is_derived = false;
  /// The tensors that the format pads, and the multiple that it padded their rows to; 0 if the files do not say.
  /// They still have all their rows.
  std::map<std::string, std::int64_t> padded;
  /// The stored arguments count the tokens, so the vocabulary is no base's guess.
  bool knows_tokens = false;
  /// If not 0, the padding is not zeros, and under another layout it ended at a multiple of this.
  std::int64_t padding_unit = 0;
  /// The names that the tensors had.
  std::set<std::string> spellings;
  /// Why a naming that the format calls for cannot be applied, and what would work.
  std::string refusal;
  std::string remedy;
  std::vector<std::string> notes;
};

/// What a job knows of a checkpoint besides its files. Any of it may be null.
struct TranslationOptions {
  /// A naming's name.
  Data chosen{};
  /// The config beside the weights, and that of the model that they were trained from.
  Data own_config{};
  Data base_config{};
  /// The user's values for keys of the config, which win over all others.
  Data overrides{};
  /// Serves if there is no other config, and none can be derived.
  std::function<Data()> spare_config{};
  /// Arguments that the user calls harmless.
  std::vector<std::string> allowed_keys{};
};

Translation translate(const Registry& registry, const TranslationOptions& options, Checkpoint& checkpoint,
                      TrainingState& state);

/// What torch calls the dtype of the largest tensor.
template <class Tensors>
std::string torch_dtype_of(const Tensors& tensors) {
  const auto largest = std::ranges::max_element(tensors, {}, [](const auto& tensor) { return count(tensor.shape); });
  return torch_name(largest == tensors.end() ? DType::f32 : largest->dtype);
}

}  // namespace shardwright
