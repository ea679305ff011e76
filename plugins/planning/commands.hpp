// The plugin's commands.
#pragma once

#include <shardwright/command.hpp>

namespace shardwright {

Result balance_command(const Session& session);
Result estimate_command(const Session& session);
Result search_command(const Session& session);

/// The keys that say what is trained on what, and how, besides pp and vpp.
std::vector<std::string> training_keys();

}  // namespace shardwright
