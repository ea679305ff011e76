// Another way to cut the shipped attention layer: every rank keeps all of K and V, as suits multi-query attention.
#include <shardwright/plugin.hpp>

using namespace shardwright;

SHARDWRIGHT_PLUGIN("shared_kv", registry) {
  Patterns& attention = registry.patterns("attention");
  Placements placements = attention.placements("tp1d", "heads");
  for (const char* role : {"k", "v", "qkv"}) placements[role] = replicated();
  attention.pattern("tp1d", "shared_kv", placements);
}
