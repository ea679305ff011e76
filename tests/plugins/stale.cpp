// A library that must be refused before any of its code runs: built for another ABI, or with no tag at all.
#include <cstdio>
#include <shardwright/plugin.hpp>

namespace {
__attribute__((constructor)) void announce() { std::puts("the plugin's code ran"); }
}  // namespace

#ifndef UNTAGGED
extern "C" SHARDWRIGHT_API __attribute__((section(".sw_abi"), used))
const shardwright::PluginTag shardwright_tag{"shardwright", 0, shardwright::standard_library_abi, "stale"};
#endif

extern "C" SHARDWRIGHT_API void shardwright_register(shardwright::Registry& /*registry*/) {}
