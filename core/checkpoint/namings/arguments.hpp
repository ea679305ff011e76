// Whether a trainer's arguments and a config describe the same model (docs/namings.md#arguments).
#pragma once

#include <shardwright/account.hpp>

#include "checkpoint/namings/naming.hpp"

namespace shardwright {

/// What the user says.
struct ArgumentChoices {
  /// By dotted key, the values that the user gave the config.
  Data overrides{};
  /// Arguments and settings that are not to be judged.
  std::vector<std::string> allowed{};
};

/// The config that the arguments alone give, with the user's values. It is still to be reconciled with them.
Data derive_config(const Convention& convention, const ArgumentChoices& choices);

/// Throws if the arguments count other heads or layers than the config. Such a config can fit every shape.
void require_same_sizes(const Convention& convention);

/// Returns the config of the model that was trained: a base's config takes the values that the arguments state.
/// Throws, naming each argument that changes the mathematics in a way that the config does not.
Data reconcile(const Convention& convention, const ArgumentChoices& choices, Account& account);

/// Lists the stored arguments that the naming neither reads nor knows to be harmless.
void list_unknown_arguments(const Convention& convention, Account& account);

/// The source's arguments, if they are this naming's, under the mesh's and, if `with_model`, the config's.
Data arguments_to_store(const Convention& convention, bool with_model);

/// For writing. Throws, naming each setting of the config that the arguments do not describe.
void require_described(const Convention& convention, const ArgumentChoices& choices, Account& account);

}  // namespace shardwright
