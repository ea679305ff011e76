// The format that `split` writes by default. It uses the same interface as a plugin's.
#pragma once

#include <shardwright/registry.hpp>

namespace shardwright {

inline constexpr const char* native_format = "native";

void register_native_format(Registry& registry);

}  // namespace shardwright
