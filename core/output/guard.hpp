// Whether an output may take its place. Everything that a command writes is judged here first.
#pragma once

#include <filesystem>

#include "job/context.hpp"
#include "output/occupant.hpp"

namespace shardwright {

/// Throws if writing `target` could harm a checkpoint that the command has opened.
void guard_sources(const Context& context, const std::filesystem::path& target);

/// Throws if no folder can be renamed to `target`.
void guard_renaming(const Context& context, const std::filesystem::path& target);

/// Throws unless all that is at `target` may be deleted: it is one checkpoint and nothing else, and the job is forced.
void guard_replacing(const Context& context, const std::filesystem::path& target, const Occupant& occupant,
                     bool is_forced);

/// Throws unless a checkpoint's files in `target` may be replaced one by one, with all other files left as they are.
/// `unforced` is the error for a job that lacks only --force.
void guard_replacing_files(const std::filesystem::path& target, const Occupant& occupant, bool is_forced,
                           const Error& unforced);

/// Throws unless a single file may be written at `path`, which is a setting.
void guard_file(const Context& context, const Data& path);

Error already_exists(const std::filesystem::path& path);

}  // namespace shardwright
