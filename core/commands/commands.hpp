// The commands.
#pragma once

#include <shardwright/job.hpp>
#include <string_view>
#include <vector>

#include "job/context.hpp"

namespace shardwright {

/// A command's part in a chain of steps.
enum class Chaining : std::uint8_t {
  reads,
  /// Later steps work on its output.
  writes,
  /// After a step that wrote, it compares that output with the job's model.
  compares,
};

struct Command {
  std::string_view name;
  std::string_view summary;
  std::vector<std::string_view> examples;
  /// The keys of the options that it takes, besides those that all do.
  std::vector<std::string_view> options;
  Result (*run)(const Context&);
  Chaining chaining = Chaining::reads;
};

const std::vector<Command>& commands();
/// Throws for an unknown name, suggesting the nearest.
const Command& command(const Data& name);

Result inspect_command(const Context& context);
Result plan_command(const Context& context);
Result split_command(const Context& context);
Result merge_command(const Context& context);
Result check_command(const Context& context);
Result forward_command(const Context& context);
Result verify_command(const Context& context);
Result propagate_command(const Context& context);
Result balance_command(const Context& context);
Result estimate_command(const Context& context);
Result search_command(const Context& context);
Result plugins_command(const Context& context);
Result test_plugins(const Context& context);

/// The keys that say what is trained on what, and how, besides pp and vpp.
std::vector<std::string_view> training_keys();

}  // namespace shardwright
