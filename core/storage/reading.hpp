// What readers of headers share, beside files.hpp.
#pragma once

#include <shardwright/storage.hpp>
#include <string_view>

namespace shardwright {

/// Throws if a file that starts with `start` is a Git LFS pointer.
void refuse_lfs_pointer(const Location& path, std::string_view start);

}  // namespace shardwright
