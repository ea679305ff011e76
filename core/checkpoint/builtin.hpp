// The two formats that the commands are defined by. They use the same interface as a plugin's.
#pragma once

#include <shardwright/registry.hpp>

namespace shardwright {

inline constexpr const char* native_format = "native";
inline constexpr const char* huggingface_format = "huggingface";

void register_native_format(Registry& registry);
void register_huggingface_format(Registry& registry);

}  // namespace shardwright
