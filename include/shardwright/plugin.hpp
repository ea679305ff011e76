// What every plugin includes. An adapter, an encoding, a runtime or a schedule also needs the header of that name.
//
//   SHARDWRIGHT_PLUGIN("my_layer", registry) {
//     registry.add_layer<MyLayer>("my_layer", {"weight"}).pattern("tp1d", "col", {{"weight", cut("out")}});
//   }
#pragma once

#include <cstdint>
#include <shardwright/error.hpp>
#include <shardwright/fingerprint.hpp>
#include <shardwright/format.hpp>
#include <shardwright/op.hpp>
#include <shardwright/registry.hpp>

namespace shardwright {

/// Which C++ library the plugin's strings and containers come from.
#if defined(_GLIBCXX_DEBUG) || !defined(_GLIBCXX_USE_CXX11_ABI) || !_GLIBCXX_USE_CXX11_ABI
inline constexpr std::uint32_t standard_library_abi = 0;
#else
inline constexpr std::uint32_t standard_library_abi = 1;
#endif

/// The host reads this from the library's file, before any of the library's code runs.
/// Every release lays it out alike, so that each can tell another's plugins from its own.
struct PluginTag {
  char magic[12];
  std::uint32_t abi;
  std::uint32_t standard_library;
  char name[44];
};

}  // namespace shardwright

/// Defines the plugin's tag and its entry point, which runs once for each host that loads it.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are a literal and a declarator.
#define SHARDWRIGHT_PLUGIN(name, registry)                                                                             \
  extern "C" SHARDWRIGHT_API __attribute__((section(".sw_abi"), used)) const ::shardwright::PluginTag shardwright_tag{ \
      "shardwright", ::shardwright::plugin_abi, ::shardwright::standard_library_abi, name};                            \
  extern "C" SHARDWRIGHT_API void shardwright_register(::shardwright::Registry& registry)
// NOLINTEND(bugprone-macro-parentheses)
