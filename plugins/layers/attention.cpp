// Multi-head and grouped-query attention, with Q, K and V stored apart or fused. A second input gives the keys and
// values, as an encoder's output does.
#include <shardwright/plugin.hpp>
#include <shardwright/tables.hpp>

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
void declare_norm(Declaration& holds, const std::string& role, const Data& norm, const Dim& all, std::int64_t width) {
  norm.allow_only({"span", "type", "epsilon", "bias", "offset", "weight"});
  const std::string span = norm.text("span", "head");
  if (span != "head" && span != "all")
    throw Error("a norm cannot span `" + span + "`", {.where = norm["span"].origin(), .works = "head or all"});
  Data attributes = without(norm, {"span"});
  if (span == "head") attributes.set("width", width);
  if (span == "all") attributes.set("spans_ranks", true);
  if (span == "all" && all.grain.parts.front().leaders > 0) attributes.set("head_dim", width);
  holds.child(role, "norm", attributes, {{"hidden", span == "head" ? Dim{width} : all}});
}

using Values = std::vector<Value>;

void require_inputs(const Values& inputs, std::size_t least, const std::string& form) {
  if (inputs.size() < least) throw Error("there are too few arguments for " + form);
}

/// x, and perhaps the source of the keys and values → q, k, v
Values project(Graph& g, const Values& inputs, const Data& keywords = {}) {
  keywords.allow_only({});
  if (!g.has("qkv")) return {g.call("q", {inputs.front()}), g.call("k", {inputs.back()}), g.call("v", {inputs.back()})};
  if (inputs.size() > 1) throw Error("a fused weight cannot take keys and values from a second input");
  const Heads heads(g.attributes());
  const Shape sections{heads.queries * heads.width, heads.keys * heads.width, heads.keys * heads.width};
  return g.ops("split", {g.call("qkv", inputs)},
               {{"axis", -1}, {"sections", sections}, {"rounds", g.attributes().flag("interleaved") ? heads.keys : 1}});
}

/// q, k, and perhaps v → the same, after their norms and `clip`
Values normalise(Graph& g, Values qkv, const Data& keywords = {}) {
  keywords.allow_only({});
  require_inputs(qkv, 2, "normalise(q, k)");
  if (g.has("q_norm")) qkv[0] = g.call("q_norm", {qkv[0]});
  if (g.has("k_norm")) qkv[1] = g.call("k_norm", {qkv[1]});
  if (const Data& clip = g.attributes()["clip"]; !clip.is_null()) {
    for (Value& part : qkv) part = g.op("rescale", {part}, {{"min", -clip.as_real()}, {"max", clip}});
  }
  return qkv;
}

/// Queries or keys → the same, turned. The keywords override the table `rotary`, and `head_dim`.
Value rotate(Graph& g, const Values& inputs, const Data& keywords = {}) {
  if (!g.attributes().has("rotary")) return inputs.front();
  const Data rotary = overlaid(g.attributes()["rotary"], without(keywords, {"head_dim"}));
  return g.op("rotary", inputs, rotation_for(rotary, keywords.integer("head_dim", Heads(g.attributes()).width)));
}

/// q, k, v → each head's result. k and v are remembered unless `cached` is false. Other keywords go to the op.
Value attend(Graph& g, Values qkv, const Data& keywords = {}) {
  require_inputs(qkv, 3, "attend(q, k, v)");
  const Data& attributes = g.attributes();
  if (g.has("keys") && keywords.flag("cached", true)) {
    qkv[1] = g.remember("keys", qkv[1]);
    qkv[2] = g.remember("values", qkv[2]);
  }
  Data options{{"head_dim", Heads(attributes).width}, {"causal", attributes.flag("causal", true)}};
  for (const char* key : {"scale", "window", "softcap", "alibi", "sinks"}) {
    if (attributes.has(key)) options.set(key, attributes[key]);
  }
  if (g.has("sinks")) qkv.push_back(g.parameter("sinks"));
  if (g.has("position_bias")) {
    qkv.push_back(g.parameter("position_bias"));
    options.set("max_distance", attributes.at("max_distance"));
  }
  return g.op("attention", qkv, overlaid(options, without(keywords, {"cached"})));
}

template <class Function>
Layer::StepFunction with_one_result(Function function) {
  return [function](Graph& g, const Values& inputs, const Data& keywords) {
    return Values{function(g, inputs, keywords)};
  };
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
      declare_norm(holds, "q_norm", attributes["qk_norm"], query, heads.width);
      declare_norm(holds, "k_norm", attributes["qk_norm"], key, heads.width);
    }
    holds.dim("queries", query);
    holds.dim("keys", key);
    holds.dim("heads", Dim::of_units(heads.queries, 1, query.noun));
    if (attributes.flag("sinks")) holds.parameter("sinks", {"heads"});
    if (attributes.has("buckets")) holds.parameter("position_bias", {"buckets", "heads"});
    if (!attributes.flag("causal", true)) return;
    holds.effect("keys", "cache");
    holds.effect("values", "cache");
  }

  Value forward(Graph& g, Value /*x*/) const override {
    const Values qkv = normalise(g, project(g, g.inputs()));
    return g.call("o", {attend(g, {rotate(g, {qkv[0]}), rotate(g, {qkv[1]}), qkv[2]})});
  }

  std::map<std::string, StepFunction> functions() const override {
    return {{"project", project},
            {"normalise", normalise},
            {"rotate", with_one_result(rotate)},
            {"attend", with_one_result(attend)}};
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
