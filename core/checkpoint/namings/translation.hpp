// Chooses a checkpoint's naming, finds the config that it needs, and applies it.
#pragma once

#include <algorithm>
#include <shardwright/open_model.hpp>
#include <shardwright/registry.hpp>
#include <shardwright/training_state.hpp>
#include <shardwright/values.hpp>

namespace shardwright {

struct Translation : NamingOutcome {
  /// Empty if none fits.
  std::string naming;
  /// Null unless the stored arguments gave the config, or some of its keys. It is then the whole config.
  Data derived_config;
  /// The names that the tensors had.
  std::set<std::string> spellings;
  /// Why a naming that the format calls for cannot be applied, and what would work.
  std::string refusal;
  std::string remedy;
  std::vector<std::string> notes;
  /// Gives the opened tensors what no pieces can, such as the dtype that they had. It may be empty.
  std::function<void(StateDict&)> recover;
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

/// What torch calls the dtype of the largest tensor that is not quantised.
template <class Tensors>
std::string torch_dtype_of(const Tensors& tensors) {
  const auto largest = std::ranges::max_element(
      tensors, {}, [](const auto& tensor) { return is_convertible(tensor.dtype) ? count(tensor.shape) : 0; });
  return torch_name(largest == tensors.end() ? DType::f32 : largest->dtype);
}

}  // namespace shardwright
