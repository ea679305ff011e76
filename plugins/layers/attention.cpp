// Multi-head and grouped-query attention, with Q, K and V stored apart or fused. A second input gives the keys and
// values, as an encoder's output does.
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

/// `span` is "head", for one norm that each head goes through, or "all".
bool norms_each_head(const Data& attributes) {
  const std::string span = attributes["qk_norm"].text("span", "head");
  if (span != "head" && span != "all")
    throw Error("a norm cannot span `" + span + "`",
                {.where = attributes["qk_norm"]["span"].origin(), .works = "head or all"});
  return span == "head";
}

Data without_span(const Data& norm) {
  norm.allow_only({"span", "type", "epsilon", "bias", "offset"});
  Data::Table rest = norm.as_table();
  std::erase_if(rest, [](const Data::Entry& entry) { return entry.first == "span"; });
  return rest;
}

Value normalised(Graph& g, const std::string& norm, Value x, std::int64_t width) {
  if (!norms_each_head(g.attributes())) return g.call(norm, {x});
  const Value by_head = g.op("reshape", {x}, {{"shape", Shape{0, 0, -1, width}}});
  return g.op("reshape", {g.call(norm, {by_head})}, {{"shape", Shape{0, 0, -1}}});
}

class Attention final : public Layer {
 public:
  std::vector<std::string> attributes() const override {
    return {"hidden",   "heads",      "kv_heads", "head_dim",     "fused",  "interleaved", "bias",
            "out_bias", "transposed", "scale",    "rotary",       "causal", "window",      "softcap",
            "clip",     "alibi",      "buckets",  "max_distance", "sinks",  "qk_norm"};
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
    if (attributes.has("qk_norm")) {
      const bool by_head = norms_each_head(attributes);
      holds.child("q_norm", "norm", without_span(attributes["qk_norm"]),
                  {{"hidden", by_head ? Dim{heads.width} : query}});
      holds.child("k_norm", "norm", without_span(attributes["qk_norm"]),
                  {{"hidden", by_head ? Dim{heads.width} : key}});
    }
    holds.dim("heads", Dim::of_units(heads.queries, 1, query.noun));
    if (attributes.flag("sinks")) holds.parameter("sinks", {"heads"});
    if (attributes.has("buckets")) holds.parameter("position_bias", {"buckets", "heads"});
    if (!attributes.flag("causal", true)) return;
    holds.effect("keys", "cache");
    holds.effect("values", "cache");
  }

  Value forward(Graph& g, Value x) const override {
    const Data& attributes = g.attributes();
    const Heads heads(attributes);
    std::vector<Value> qkv;
    if (g.has("qkv")) {
      if (g.inputs().size() > 1) throw Error("a fused weight cannot take keys and values from a second input");
      const Shape sections{heads.queries * heads.width, heads.keys * heads.width, heads.keys * heads.width};
      qkv = g.ops("split", {g.call("qkv", {x})},
                  {{"axis", -1}, {"sections", sections}, {"rounds", attributes.flag("interleaved") ? heads.keys : 1}});
    } else {
      qkv = {g.call("q", {x}), g.call("k", {g.inputs().back()}), g.call("v", {g.inputs().back()})};
    }
    if (g.has("q_norm")) {
      qkv[0] = normalised(g, "q_norm", qkv[0], heads.width);
      qkv[1] = normalised(g, "k_norm", qkv[1], heads.width);
    }
    if (attributes.has("clip")) {
      for (Value& part : qkv)
        part = g.op("rescale", {part}, {{"min", -attributes["clip"].as_real()}, {"max", attributes["clip"]}});
    }
    if (attributes.has("rotary")) {
      const Data rotation = rotation_for(attributes["rotary"], heads.width);
      for (const std::size_t i : {0, 1}) qkv[i] = g.op("rotary", {qkv[i]}, rotation);
    }
    if (g.has("keys")) qkv = {qkv[0], g.remember("keys", qkv[1]), g.remember("values", qkv[2])};
    Data options{{"head_dim", heads.width}, {"causal", attributes.flag("causal", true)}};
    for (const char* key : {"scale", "window", "softcap", "alibi", "sinks"}) {
      if (attributes.has(key)) options.set(key, attributes[key]);
    }
    if (g.has("sinks")) qkv.push_back(g.parameter("sinks"));
    if (g.has("position_bias")) {
      qkv.push_back(g.parameter("position_bias"));
      options.set("max_distance", attributes.at("max_distance"));
    }
    return g.call("o", {g.op("attention", qkv, options)});
  }

  Example example(const Pick& pick) const override {
    const std::int64_t hidden = pick(3, 9);
    const std::int64_t keys = pick(1, 3);
    Example example{
        {{pick(1, 3), pick(1, 4), hidden}},
        {{"hidden", hidden}, {"heads", keys * pick(1, 4)}, {"kv_heads", keys}, {"head_dim", 2 * pick(1, 2)}}};
    for (const char* flag : {"fused", "interleaved", "bias", "transposed", "sinks", "causal"})
      example.attributes.set(flag, pick(0, 1) == 1);
    if (pick(0, 1) == 1) example.attributes.set("rotary", {{"base", 100}});
    if (pick(0, 1) == 1) example.attributes.set("qk_norm", {{"span", pick(0, 1) == 1 ? "head" : "all"}});
    return example;
  }
};

/// What has a value for each head is small, and is cut only where the heads lie along one axis.
Placements project_then_join(const std::string& first, const std::string& second, const Placement& by_head) {
  return {{"q", in_mode(first)},  {"k", in_mode(first)}, {"v", in_mode(first)},     {"qkv", in_mode(first)},
          {"o", in_mode(second)}, {"sinks", by_head},    {"position_bias", by_head}};
}

}  // namespace

SHARDWRIGHT_PLUGIN("attention", registry) {
  Patterns& table = registry.add_layer<Attention>("attention", {"q", "k", "v", "qkv", "o", "sinks", "position_bias"});
  for (const std::string pattern : {"tp1d", "tp2d", "tp2p5d", "tp3d"}) {
    table.pattern(pattern, "heads", project_then_join("col", "row", pattern == "tp1d" ? cut("heads") : replicated()))
        .pattern(pattern, "hidden", project_then_join("row", "col", replicated()));
  }
}
