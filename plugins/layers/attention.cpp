// Multi-head and grouped-query self-attention, with Q, K and V stored apart or fused.
#include <shardwright/plugin.hpp>

#include "rotation.hpp"

namespace {
using namespace shardwright;

struct Heads {
  std::int64_t hidden;
  std::int64_t queries;
  std::int64_t keys;
  std::int64_t width;

  explicit Heads(const Data& attributes)
      : hidden(attributes.at("hidden").as_count()),
        queries(attributes.at("heads").as_count()),
        keys(attributes.has("kv_heads") ? attributes["kv_heads"].as_count() : queries),
        width(attributes.has("head_dim") ? attributes["head_dim"].as_count() : hidden / queries) {
    const auto require_multiple = [&](std::int64_t whole, const char* what, std::int64_t part, const char* key) {
      if (whole % part == 0) return;
      throw Error(std::to_string(whole) + what + " cannot be shared equally among " + std::to_string(part) + " " + key,
                  {.where = attributes[key].origin()});
    };
    require_multiple(queries, " query heads", keys, "kv_heads");
    if (!attributes.has("head_dim")) require_multiple(hidden, " features", queries, "heads");
  }
};

class Attention final : public Layer {
 public:
  std::vector<std::string> attributes() const override {
    return {"hidden", "heads",    "kv_heads",   "head_dim", "fused", "interleaved",
            "bias",   "out_bias", "transposed", "scale",    "rotary"};
  }

  void declare(const Data& attributes, Declaration& holds) const override {
    const Heads heads(attributes);
    const Dim hidden{heads.hidden};
    const Dim query = Dim::of_units(heads.queries, heads.width, "query heads");
    const Dim key = Dim::following(query, heads.keys, heads.width);
    Data linear{{"bias", attributes.flag("bias")}, {"transposed", attributes.flag("transposed")}};
    if (attributes.flag("fused")) {
      // Interleaved, each KV head lies right after the query heads that use it.
      const std::int64_t rounds = attributes.flag("interleaved") ? heads.keys : 1;
      holds.child("qkv", "linear", linear, {{"in", hidden}, {"out", Dim::fused({query, key, key}, rounds)}});
    } else {
      holds.child("q", "linear", linear, {{"in", hidden}, {"out", query}});
      holds.child("k", "linear", linear, {{"in", hidden}, {"out", key}});
      holds.child("v", "linear", linear, {{"in", hidden}, {"out", key}});
    }
    linear.set("bias", attributes.flag("out_bias", attributes.flag("bias")));
    holds.child("o", "linear", linear, {{"in", query}, {"out", hidden}});
    holds.effect("keys", "cache");
    holds.effect("values", "cache");
  }

  Value forward(Graph& g, Value x) const override {
    const Data& attributes = g.attributes();
    const Heads heads(attributes);
    std::vector<Value> qkv;
    if (g.has("qkv")) {
      const Shape sections{heads.queries * heads.width, heads.keys * heads.width, heads.keys * heads.width};
      qkv = g.ops("split", {g.call("qkv", {x})},
                  {{"axis", -1}, {"sections", sections}, {"rounds", attributes.flag("interleaved") ? heads.keys : 1}});
    } else {
      qkv = {g.call("q", {x}), g.call("k", {x}), g.call("v", {x})};
    }
    if (attributes.has("rotary")) {
      const Data rotation = rotation_for(attributes["rotary"], heads.width);
      for (const std::size_t i : {0, 1}) qkv[i] = g.op("rotary", {qkv[i]}, rotation);
    }
    const Value mixed = g.op("attention", {qkv[0], g.remember("keys", qkv[1]), g.remember("values", qkv[2])},
                             {{"head_dim", heads.width}, {"scale", attributes["scale"]}, {"causal", true}});
    return g.call("o", {mixed});
  }

  Example example(const Pick& pick) const override {
    const std::int64_t hidden = pick(3, 9);
    const std::int64_t keys = pick(1, 3);
    Example example{
        {{pick(1, 3), pick(1, 4), hidden}},
        {{"hidden", hidden}, {"heads", keys * pick(1, 4)}, {"kv_heads", keys}, {"head_dim", 2 * pick(1, 2)}}};
    for (const char* flag : {"fused", "interleaved", "bias", "transposed"})
      example.attributes.set(flag, pick(0, 1) == 1);
    if (pick(0, 1) == 1) example.attributes.set("rotary", {{"base", 100}});
    return example;
  }
};

Placements project_then_join(const std::string& first, const std::string& second) {
  return {{"q", in_mode(first)},
          {"k", in_mode(first)},
          {"v", in_mode(first)},
          {"qkv", in_mode(first)},
          {"o", in_mode(second)}};
}

}  // namespace

SHARDWRIGHT_PLUGIN("attention", registry) {
  Patterns& table = registry.add_layer<Attention>("attention", {"q", "k", "v", "qkv", "o"});
  for (const char* pattern : {"tp1d", "tp2d", "tp2p5d", "tp3d"}) {
    table.pattern(pattern, "heads", project_then_join("col", "row"))
        .pattern(pattern, "hidden", project_then_join("row", "col"));
  }
}
