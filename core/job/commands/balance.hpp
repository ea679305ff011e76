// balance: its settings and its entry in the table of commands.
#pragma once

#include "job/command.hpp"
#include "job/options.hpp"

namespace shardwright {

std::vector<Option> balance_options();
Command balance_command();

/// The job's settings, with the layout of the stage plan that they name filled in.
Data with_stage_plan(const Data& settings, const Registry& registry);

}  // namespace shardwright
