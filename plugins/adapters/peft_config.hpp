// The config of an adapter that lies in a trainer's files. Its tensors do not show its alpha, so that comes from the
// run's other files or from the user.
#pragma once

#include <optional>
#include <shardwright/adapter_format.hpp>

#include "peft_names.hpp"

namespace shardwright::peft {

/// verl's record of the rank and the alpha.
inline constexpr std::string_view train_meta_name = "lora_train_meta.json";

struct Statement {
  Location file;
  Data keys;
  /// It is a whole adapter_config.json, and not a trainer's record of some keys.
  bool is_whole = true;
};

/// The file that the user names; else the run's own, up to the nearest folder that has a whole config.
std::vector<Statement> statements_on(const OpenModel& model, const AdapterChoices& choices, const std::string& adapter);

/// What they and the user agree on. Without a whole config, the tensors show what was adapted. `names` are those of one
/// adapter and of the base. Throws if nothing gives the alpha.
Data settled_config(const OpenModel& model, const AdapterChoices& choices, const std::vector<Statement>& statements,
                    const std::vector<Named>& names);

/// Refuses to go on without a whole config, since the tensors do not show `what`.
[[noreturn]] void ask_for_config(const OpenModel& model, const std::string& what);

/// verl writes an alpha of 0 where it does not know it.
bool states_alpha(const Data& config);

}  // namespace shardwright::peft
