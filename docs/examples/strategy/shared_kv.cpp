// Another way to cut the shipped attention layer: every rank keeps all of K and V, as suits multi-query attention.
#include <shardwright/plugin.hpp>

using namespace shardwright;

SHARDWRIGHT_PLUGIN("shared_kv", registry) {
  registry.patterns("attention")
      .pattern("tp1d", "shared_kv",
               {{"q", in_mode("col")},
                {"k", replicated()},
                {"v", replicated()},
                {"qkv", replicated()},
                {"o", in_mode("row")}});
}
