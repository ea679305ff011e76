// What the names in the state dict of a model with a LoRA adapter say. In memory PEFT wraps each module that it adapts,
// and keeps that module's tensors by the name of their adapter:
//   base_model.model.q_proj.base_layer.weight        the base's q_proj.weight
//   base_model.model.q_proj.lora_A.default.weight    saved as base_model.model.q_proj.lora_A.weight
#pragma once

#include <cstdint>
#include <set>
#include <shardwright/format.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace shardwright::peft {

inline constexpr std::string_view adapter_config_name = "adapter_config.json";
/// What PEFT puts before the names of the model that it wraps.
inline constexpr std::string_view wrapped_prefix = "base_model.model.";
inline constexpr std::string_view usual_adapter = "default";

enum class Role : std::uint8_t {
  /// A tensor of the model that is wrapped.
  base,
  /// One of those that an adapter has a trained copy of.
  original,
  /// A tensor of a module around the wrapped model, such as a value head.
  outside,
  /// A, B and the like.
  update,
  /// The trained copy of a module's tensor.
  copy,
  /// Some trained rows of a table, and what those rows were at first.
  rows,
  first_rows
};

struct Named {
  const StoredTensor* tensor;
  Role role;
  /// Of a tensor that is one adapter's. Empty if the names are the saved ones.
  std::string adapter{};
  /// Its name in an adapter's file, and in the model without PEFT.
  std::string saved{};
  std::string plain{};
  /// Of an update, a copy or rows: the wrapper's path, and for an update the name that follows, such as `lora_A`.
  std::string module{};
  std::string part{};

  bool is_adapters() const { return role >= Role::update; }
  bool is_a() const { return part == "lora_A" || part == "lora_embedding_A"; }
};

/// The adapters that are named after `lora_A` and the like, as they are only in memory.
std::set<std::string> adapters_in(const Checkpoint& checkpoint);

/// One for each tensor, or none if there is no update among them. Throws if there are several wrapped models.
std::vector<Named> names_in(const Checkpoint& checkpoint);

/// Without the modules that PEFT puts between a module and its tensors.
std::string without_wrappers(const std::string& path);

/// The base's tensors at any depth below a module.
std::vector<const Named*> base_below(const std::vector<Named>& names, const std::string& module);

/// Whether each module that has an update also has its weight here.
bool holds_base(const std::vector<Named>& names);

}  // namespace shardwright::peft
