// The places that no output may take.
#pragma once

#include <filesystem>

#include "job/context.hpp"

namespace shardwright {

/// Throws if writing `target` could harm a checkpoint that the command has opened, the job file or the current folder.
void guard_output(const Context& context, const std::filesystem::path& target, bool is_shared = false);

Error already_exists(const std::filesystem::path& path);

}  // namespace shardwright
