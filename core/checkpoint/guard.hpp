// Whether an output may take its place. Everything that a command writes is judged here first.
#pragma once

#include <filesystem>

#include "checkpoint/context.hpp"
#include "checkpoint/occupant.hpp"

namespace shardwright {

/// Throws if writing `target` could harm a checkpoint that the command has opened.
void guard_sources(const Context& context, const std::filesystem::path& target);

/// Throws if `target` is a part of the Hugging Face cache, whose folders stand for commits on the Hub.
void guard_cache(const Context& context, const std::filesystem::path& target);

/// Throws if no folder can be renamed to `target`.
void guard_renaming(const Context& context, const std::filesystem::path& target);

/// Throws unless all that is at `target` may be deleted: it is one checkpoint and nothing else, and the job is forced.
void guard_replacing(const Context& context, const std::filesystem::path& target, const Occupant& occupant,
                     bool is_forced);

/// Throws unless a checkpoint's files in `target` may be replaced one by one, with all other files left as they are.
/// `unforced` is the error for a job that lacks only --force.
void guard_replacing_files(const std::filesystem::path& target, const Occupant& occupant, bool is_forced,
                           const Error& unforced);

/// Throws if replacing only the checkpoint's files would leave a part of its model beside the new one.
void guard_leftovers(const std::filesystem::path& target, const Occupant& occupant);

/// Throws unless a single file may be written at `path`, which is a setting.
void guard_file(const Context& context, const Data& path);

/// Advises a name that is free: beside a checkpoint or a file, and inside any other folder.
std::string another_output(const std::filesystem::path& target, bool holds_checkpoint);

Error already_exists(const std::filesystem::path& path);

}  // namespace shardwright
