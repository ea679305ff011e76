// estimate and search: their settings and their entries in the table of commands.
#pragma once

#include "job/command.hpp"
#include "job/options.hpp"

namespace shardwright {

std::vector<Option> estimate_options();
/// The keys that say what is trained on what, and how, besides pp and vpp.
std::vector<std::string_view> training_keys();

Command estimate_command();
Command search_command();

/// `plan`, which also writes a page if the job asks for one.
Result plan_with_report(const Context& context);

}  // namespace shardwright
