// The single files that a command writes: results, plans, exports, pictures and reports.
#pragma once

#include <functional>
#include <shardwright/storage.hpp>

#include "checkpoint/context.hpp"

namespace shardwright {

/// Throws if a file may not be written at any of `paths`, which are settings, or if two are one. Null passes.
/// Writing asks this again, so a command calls it only to fail before its work and not after.
void guard_files(const Context& context, const Data::List& paths);

/// The file appears whole or not at all. Of several processes, only the first writes.
void write_file(const Context& context, const Data& path, std::int64_t size_bytes,
                const std::function<void(WritableFile&)>& fill);
void write_file(const Context& context, const Data& path, std::string_view text);

}  // namespace shardwright
