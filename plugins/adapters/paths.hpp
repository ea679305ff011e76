// The dotted paths by which PEFT names modules.
#pragma once

#include <string_view>

namespace shardwright {

/// Whether the last words of a dotted path are those of `ending`.
inline bool ends_in(std::string_view path, std::string_view ending) {
  return path.ends_with(ending) && (path.size() == ending.size() || path[path.size() - ending.size() - 1] == '.');
}

}  // namespace shardwright
