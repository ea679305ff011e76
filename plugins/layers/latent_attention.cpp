// Multi-head latent attention: keys and values come from one narrow vector for each token, and only that is cached.
#include <shardwright/plugin.hpp>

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
        rotary(attributes.at("rotary_dim").as_count()),
        value(attributes.at("value_dim").as_count()) {
    count(Shape{2, std::max({latent, key, rotary, value})});  // Throws if their sums would overflow.
  }

  Dim by_head(std::int64_t width) const { return Dim::of_units(heads, width, "query heads"); }
};

double score_scale(const Data& rotary, std::int64_t width) {
  const Data& scaling = rotary["scaling"];
  const double magnitude = scaling_type(rotary) == "default"
                               ? 1
                               : yarn_magnitude(scaling.real("factor", 1), scaling.real("mscale_all_dim", 0));
  return magnitude * magnitude / std::sqrt(static_cast<double>(width));
}

class LatentAttention final : public Layer {
 public:
  std::vector<std::string> attributes() const override {
    return {"hidden", "heads", "q_rank", "kv_rank", "key_dim", "rotary_dim", "value_dim", "epsilon", "bias", "rotary"};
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
    holds.effect("latents", "cache");
    holds.effect("keys", "cache");
  }

  Value forward(Graph& g, Value x) const override {
    const Sizes sizes(g.attributes());
    const Data& rotary = g.attributes()["rotary"];
    Data rotation = rotation_for(rotary, sizes.rotary);
    const std::vector<Value> narrow =
        g.ops("split", {g.call("kv_down", {x})}, {{"axis", -1}, {"sections", Shape{sizes.latent, sizes.rotary}}});
    const Value latents = g.remember("latents", g.call("kv_norm", {narrow[0]}));
    const Value shared = g.remember("keys", g.op("rotary", {narrow[1]}, rotation));
    const std::vector<Value> kv =
        g.ops("latent_heads", {g.call("kv_up", {latents}), shared}, {{"heads", sizes.heads}, {"key_dim", sizes.key}});

    const std::int64_t width = sizes.key + sizes.rotary;
    rotation.set("head_dim", width);
    rotation.set("start", sizes.key);
    const Value q = g.has("q") ? g.call("q", {x}) : g.call("q_up", {g.call("q_norm", {g.call("q_down", {x})})});
    return g.call("o", {g.op("attention", {g.op("rotary", {q}, rotation), kv[0], kv[1]},
                             {{"head_dim", width}, {"scale", score_scale(rotary, width)}, {"causal", true}})});
  }

  Example example(const Pick& pick) const override {
    const std::int64_t hidden = pick(3, 9);
    Example example{{{pick(1, 3), pick(1, 4), hidden}},
                    {{"hidden", hidden}, {"rotary_dim", 2}, {"bias", pick(0, 1) == 1}}};
    for (const char* size : {"heads", "kv_rank", "key_dim", "value_dim"}) example.attributes.set(size, pick(2, 5));
    if (pick(0, 1) == 1) example.attributes.set("q_rank", pick(2, 5));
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
