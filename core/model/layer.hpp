// What a Layer does unless its author says otherwise.
#pragma once

#include <string_view>

namespace shardwright {

inline constexpr std::string_view no_forward_pass = "its layer kind has no forward pass";

}  // namespace shardwright
