// Whether an output may take its place. Everything that a command writes is judged here first.
#pragma once

#include <shardwright/error.hpp>
#include <shardwright/finder.hpp>
#include <string>
#include <vector>

#include "storage/originals.hpp"

namespace shardwright {

/// Throws if writing `target` could harm a checkpoint that the command has opened.
void guard_sources(const Data& settings, const Originals& originals, const Location& target);

/// Throws if no folder can be renamed to `target`.
void guard_renaming(const Data& settings, const Location& target);

/// Throws unless all that is at `target` may be deleted: it is one checkpoint and nothing else, and the job is forced.
void guard_replacing(const Data& settings, const Location& target, const Occupant& occupant, bool is_forced);

/// Throws unless a checkpoint's files in `target` may be replaced one by one, with all other files left as they are.
/// `unforced` is the error for a job that lacks only --force.
void guard_replacing_files(const Location& target, const Occupant& occupant, bool is_forced, const Error& unforced);

/// Throws if replacing only the checkpoint's files would leave a part of its model beside the new one.
void guard_leftovers(const Location& target, const Occupant& occupant);

/// Throws unless a single file may be written at `path`, which is a setting.
void guard_file(const Registry& registry, const Data& settings, const Originals& originals, const Data& path);

Error already_exists(const Location& path);

}  // namespace shardwright
