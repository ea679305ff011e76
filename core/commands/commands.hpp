// The commands.
#pragma once

#include <shardwright/command.hpp>

#include "checkpoint/context.hpp"

namespace shardwright {

/// A command's part in a chain of steps.
enum class Chaining : std::uint8_t {
  reads,
  /// Later steps work on its output.
  writes,
  /// After a step that wrote, it compares that output with the job's model.
  compares,
};

Chaining chaining_of(const Command& command);
void register_commands(Registry& registry);

Result inspect_command(const Context& context);
Result plan_command(const Context& context);
Result split_command(const Context& context);
Result merge_command(const Context& context);
Result check_command(const Context& context);
Result forward_command(const Context& context);
Result verify_command(const Context& context);
Result propagate_command(const Context& context);
Result plugins_command(const Context& context);
Result test_plugins(const Context& context);

}  // namespace shardwright
