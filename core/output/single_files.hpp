// The single files that a command writes beside its answer: plans, exports, pictures and reports.
#pragma once

#include "job/context.hpp"

namespace shardwright {

/// Throws if a file may not be written at any of `paths`, which are settings, or if two are one. Null passes.
void guard_files(const Context& context, const Data::List& paths);
/// The file appears whole or not at all.
void write_file(const Context& context, const Data& path, std::string_view text);

}  // namespace shardwright
