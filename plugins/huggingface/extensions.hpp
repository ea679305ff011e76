// What this plugin registers.
#pragma once

#include <shardwright/registry.hpp>

namespace shardwright::huggingface {

inline constexpr const char* format_name = "huggingface";

void add_format(Registry& registry);
void add_finder(Registry& registry);
void add_library(Registry& registry);
void add_auditor(Registry& registry);

}  // namespace shardwright::huggingface
