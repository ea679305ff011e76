// Multi-head latent attention: keys and values come from one narrow vector for each token, and only that is cached.
#include <shardwright/plugin.hpp>
#include <shardwright/tables.hpp>

#include "rotation.hpp"

namespace {
using namespace shardwright;

struct Sizes {
  std::int64_t heads;
  std::int64_t latent;
  /// The parts of a key: each head's own, and the rotary one that all share.
  std::int64_t key;
  std::int64_t rotary;
  std::int64_t value;

  explicit Sizes(const Data& attributes)
      : heads(attributes.at("heads").as_count()),
        latent(attributes.at("kv_rank").as_count()),
        key(attributes.at("key_dim").as_count()),
        rotary(attributes.at("rotary_dim").as_count(0)),
        value(attributes.at("value_dim").as_count()) {
    count(Shape{2, std::max({latent, key, rotary, value})});  // Throws if their sums would overflow.
  }

  Dim by_head(std::int64_t width) const { return Dim::of_units(heads, width, "query heads"); }
};

using Values = std::vector<Value>;

/// Without the table `rotary` its defaults serve. Only `rotary = false` turns nothing.
bool is_turned(const Data& attributes) { return attributes["rotary"] != Data(false) && Sizes(attributes).rotary > 0; }

double score_scale(const Data& attributes, std::int64_t width) {
  if (attributes.has("scale")) return attributes["scale"].as_real();
  double magnitude = 1;
  if (const Data& rotary = attributes["rotary"]; is_turned(attributes) && scaling_type(rotary) != "default")
    magnitude = yarn_magnitude(rotary["scaling"].real("factor", 1), rotary["scaling"].real("mscale_all_dim", 0));
  return magnitude * magnitude / std::sqrt(static_cast<double>(width));
}

/// Turns `rotary_dim` elements of each head of `head_dim`, the last ones unless `start` is given. Other keywords
/// override the table `rotary`.
Values rotate(Graph& g, const Values& inputs, const Data& keywords = {}) {
  if (!is_turned(g.attributes())) return {inputs.front()};
  const Sizes sizes(g.attributes());
  const std::int64_t width = keywords.integer("head_dim", sizes.key + sizes.rotary);
  Data rotation =
      rotation_for(overlaid(g.attributes()["rotary"], without(keywords, {"head_dim", "start"})), sizes.rotary);
  rotation.set("head_dim", width);
  rotation.set("start", keywords.integer("start", width - sizes.rotary));
  return {g.op("rotary", inputs, rotation)};
}

Value normalised(Graph& g, const std::string& role, Value x) { return g.has(role) ? g.call(role, {x}) : x; }

/// x → the latents, and the piece of key that all heads share, if there is one
Values compress(Graph& g, const Values& inputs, const Data& keywords = {}) {
  keywords.allow_only({});
  const Sizes sizes(g.attributes());
  Values narrow{g.call("kv_down", {inputs.front()})};
  if (sizes.rotary > 0)
    narrow = g.ops("split", narrow, {{"axis", -1}, {"sections", Shape{sizes.latent, sizes.rotary}}});
  narrow[0] = normalised(g, "kv_norm", narrow[0]);
  return narrow;
}

/// What compress() gives → k, turned, and v. It remembers the narrow values, so these are of all tokens so far.
Values expand(Graph& g, const Values& narrow, const Data& keywords = {}) {
  keywords.allow_only({});
  const Sizes sizes(g.attributes());
  if (narrow.size() != (sizes.rotary > 0 ? 2U : 1U)) throw Error("expand() takes the values that compress() gives");
  const Value both = g.call("kv_up", {g.remember("latents", narrow[0])});
  if (sizes.rotary == 0) {
    const Shape sections{sizes.by_head(sizes.key).size, sizes.by_head(sizes.value).size};
    return g.ops("split", {both}, {{"axis", -1}, {"sections", sections}, {"rounds", sizes.heads}});
  }
  const Value shared = g.remember("keys", rotate(g, {narrow[1]}, {{"head_dim", sizes.rotary}}).front());
  return g.ops("latent_heads", {both, shared}, {{"heads", sizes.heads}, {"key_dim", sizes.key}});
}

/// x → q, k and v, ready to attend
Values project(Graph& g, const Values& inputs, const Data& keywords = {}) {
  const Value x = inputs.front();
  const Values kv = expand(g, compress(g, inputs, keywords));
  const Value q = g.has("q") ? g.call("q", {x}) : g.call("q_up", {normalised(g, "q_norm", g.call("q_down", {x}))});
  return {rotate(g, {q}).front(), kv[0], kv[1]};
}

/// q, k, v → each head's result. Further inputs and keywords go to the op.
Values attend(Graph& g, const Values& inputs, const Data& keywords = {}) {
  const Sizes sizes(g.attributes());
  const std::int64_t width = sizes.key + sizes.rotary;
  Data options{{"head_dim", width}, {"scale", score_scale(g.attributes(), width)}, {"causal", true}};
  if (g.attributes().has("window")) options.set("window", g.attributes()["window"]);
  for (const auto& [key, value] : keywords.as_table()) options.set(key, value);
  return {g.op("attention", inputs, options)};
}

class LatentAttention final : public Layer {
 public:
  std::vector<std::string> attributes() const override {
    return {"hidden",    "heads",   "q_rank", "kv_rank", "key_dim", "rotary_dim",
            "value_dim", "epsilon", "bias",   "rotary",  "scale",   "window"};
  }

  void declare(const Data& attributes, Declaration& holds) const override {
    const Sizes sizes(attributes);
    const Dim hidden{attributes.at("hidden").as_count()};
    const Dim query = sizes.by_head(sizes.key + sizes.rotary);
    const Data biased{{"bias", attributes.flag("bias")}};
    const Data norm{{"epsilon", attributes["epsilon"]}};
    if (attributes.has("q_rank")) {
      const Dim rank{attributes["q_rank"].as_count()};
      holds.child("q_down", "linear", biased, {{"in", hidden}, {"out", rank}});
      holds.child("q_norm", "norm", norm, {{"hidden", rank}});
      holds.child("q_up", "linear", {}, {{"in", rank}, {"out", query}});
    } else {
      holds.child("q", "linear", {}, {{"in", hidden}, {"out", query}});
    }
    holds.child("kv_down", "linear", biased, {{"in", hidden}, {"out", {sizes.latent + sizes.rotary}}});
    holds.child("kv_norm", "norm", norm, {{"hidden", {sizes.latent}}});
    holds.child("kv_up", "linear", {}, {{"in", {sizes.latent}}, {"out", sizes.by_head(sizes.key + sizes.value)}});
    holds.child("o", "linear", biased, {{"in", sizes.by_head(sizes.value)}, {"out", hidden}});
    holds.dim("heads", sizes.by_head(1));
    holds.effect("latents", "cache");
    if (sizes.rotary > 0) holds.effect("keys", "cache");
  }

  Value forward(Graph& g, Value x) const override { return g.call("o", attend(g, project(g, {x}))); }

  std::map<std::string, StepFunction> functions() const override {
    return {{"compress", compress}, {"expand", expand}, {"project", project}, {"rotate", rotate}, {"attend", attend}};
  }

  Example example(const Pick& pick) const override {
    const std::int64_t hidden = pick(3, 9);
    Example example{
        {{pick(1, 3), pick(1, 4), hidden}},
        {{"hidden", hidden}, {"rotary_dim", 2 * pick(0, 1)}, {"window", pick(0, 2)}, {"bias", pick(0, 1) == 1}}};
    for (const char* size : {"heads", "kv_rank", "key_dim", "value_dim"}) example.attributes.set(size, pick(2, 5));
    if (pick(0, 1) == 1) example.attributes.set("q_rank", pick(2, 5));
    if (pick(0, 2) == 0) example.attributes.set("rotary", false);
    return example;
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("latent_attention", registry) {
  registry.add_layer<LatentAttention>("latent_attention", {"q", "q_down", "q_up", "kv_down", "kv_up", "o"})
      .pattern("tp1d", "heads",
               {{"q", in_mode("col")},
                {"q_down", replicated()},
                {"q_up", in_mode("col")},
                {"kv_down", replicated()},
                {"kv_up", in_mode("col")},
                {"o", in_mode("row")}});
}
