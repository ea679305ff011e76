// A library that must be refused before any of its code runs: with release 0.1's tag, or with none.
#include <cstdio>
#include <shardwright/plugin.hpp>

namespace {
__attribute__((constructor)) void announce() { std::puts("the plugin's code ran"); }
}  // namespace

#ifndef UNTAGGED
extern "C" SHARDWRIGHT_API __attribute__((section(".sw_abi"), used))
const shardwright::PluginTag shardwright_tag{"shardwright", 1, shardwright::standard_library_abi, "stale"};
#endif

extern "C" SHARDWRIGHT_API void shardwright_register(shardwright::Registry& /*registry*/) {}
