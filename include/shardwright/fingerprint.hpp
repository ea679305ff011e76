// Which headers these are. `./dev format` writes this file, and a test fails when it is stale.
#pragma once

#include <cstdint>

namespace shardwright {

/// A hash of the other headers in this folder. A host loads only the plugins that carry its own.
inline constexpr std::uint32_t plugin_abi = 0x4d583ac8;

}  // namespace shardwright
