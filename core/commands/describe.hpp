// What the command line and the Python package build their flags and keywords from.
#pragma once

#include <shardwright/registry.hpp>

// Exported for the front ends that are installed with the library, and promised to no one else.
namespace shardwright::internal {

/// Every command, with its summary, examples and options (flag, job-file key, type, help).
SHARDWRIGHT_API Data describe_commands(const Registry& registry);
/// The same for `run` alone, which no plugin can change.
SHARDWRIGHT_API Data describe_run();

}  // namespace shardwright::internal
