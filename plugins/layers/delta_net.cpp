// Linear attention by the gated delta rule: gated DeltaNet, and Kimi's KDA, whose memories fade key by key. It is cut
// by value heads, and key heads follow them as KV heads do. Its states are the convolution's last rows and the
// memories.
#include <array>
#include <shardwright/plugin.hpp>

namespace {
using namespace shardwright;

using Values = std::vector<Value>;

std::int64_t key_heads_in(const Data& attributes) {
  const std::int64_t heads = attributes.at("heads").as_count();
  const std::int64_t keys = attributes.has("key_heads") ? attributes["key_heads"].as_count() : heads;
  if (heads % keys == 0) return keys;
  throw Error(
      std::to_string(heads) + " value heads cannot be shared equally among " + std::to_string(keys) + " key_heads",
      {.where = attributes["key_heads"].origin()});
}

struct Sizes {
  std::int64_t heads;
  std::int64_t key_heads;
  std::int64_t key_width;
  Dim each_head;
  Dim key;
  Dim value;

  explicit Sizes(const Data& attributes)
      : heads(attributes.at("heads").as_count()),
        key_heads(key_heads_in(attributes)),
        key_width(attributes.at("key_dim").as_count()),
        each_head(by_head(1)),
        key(Dim::following(each_head, key_heads, key_width)),
        value(by_head(attributes.at("value_dim").as_count())) {}

  Dim by_head(std::int64_t width) const { return Dim::of_units(heads, width, "value heads"); }
};

/// The roles of a convolution, and the dim of its channels.
struct Convolution {
  const char* filter;
  const char* history;
  const char* channels;
};
constexpr Convolution joint{"convolution", "history", "channels"};
constexpr std::array<Convolution, 3> separate{{{"q_convolution", "q_history", "keys"},
                                               {"k_convolution", "k_history", "keys"},
                                               {"v_convolution", "v_history", "values"}}};

/// The joint filter as equal pieces, which ignore where Q, K and V end. So they are not cut.
constexpr std::array<const char*, 3> thirds{"first_third", "second_third", "last_third"};

Value filter_of(Graph& g, const Convolution& roles) {
  if (g.has(roles.filter)) return g.parameter(roles.filter);
  return g.op("concat", {g.parameter(thirds[0]), g.parameter(thirds[1]), g.parameter(thirds[2])}, {{"axis", 0}});
}

Value activated(Graph& g, Value x, const char* attribute) {
  const Data& function = g.attributes()[attribute];
  return g.op("elementwise_unary", {x}, {{"function", function.is_null() ? Data("silu") : function}});
}

Values split(Graph& g, Value x, const Shape& sections, std::int64_t rounds = 1) {
  return g.ops("split", {x}, {{"axis", -1}, {"sections", sections}, {"rounds", rounds}});
}

/// Q, K and V, whether they are given as one value or as three.
Values apart(Graph& g, const Values& qkv) {
  const Sizes sizes(g.attributes());
  return qkv.size() == 1 ? split(g, qkv[0], {sizes.key.size, sizes.key.size, sizes.value.size}) : qkv;
}

struct Projected {
  Values qkv;
  Value strength;
  Value decay;
  Value gate;
};

Projected projected(Graph& g, Value x) {
  if (g.has("qkv_gate")) {
    const Sizes sizes(g.attributes());
    const Values wide = split(g, g.call("qkv_gate", {x}),
                              {sizes.key.size, sizes.key.size, sizes.value.size, sizes.value.size}, sizes.key_heads);
    const Values narrow = split(g, g.call("strength_decay", {x}), {sizes.heads, sizes.heads}, sizes.key_heads);
    return {{wide[0], wide[1], wide[2]}, narrow[0], narrow[1], wide[3]};
  }
  const auto through = [&](const std::string& role) {
    return g.call(role, {g.has(role + "_down") ? g.call(role + "_down", {x}) : x});
  };
  return {g.has("qkv") ? Values{through("qkv")} : Values{through("q"), through("k"), through("v")}, through("strength"),
          through("decay"), through("gate")};
}

/// x → q, k, v, strength, decay, gate
Values project(Graph& g, const Values& inputs, const Data& keywords) {
  keywords.allow_only({});
  const Projected parts = projected(g, inputs.front());
  Values all = apart(g, parts.qkv);
  all.insert(all.end(), {parts.strength, parts.decay, parts.gate});
  return all;
}

/// q, k, v, or the three end to end → q, k, v after the convolution and its activation
Values convolve(Graph& g, const Values& inputs, const Data& keywords = {}) {
  keywords.allow_only({});
  if (inputs.size() != 1 && inputs.size() != 3) throw Error("the arguments do not fit convolve(q, k, v)");
  const auto apply = [&](const Convolution& roles, Value x) {
    const Values results = g.ops("causal_convolution", {x, filter_of(g, roles), g.state(roles.history)}, {});
    g.update(roles.history, results[1]);
    return activated(g, results[0], "activation");
  };
  if (g.has(joint.history))
    return apart(g, {apply(joint, inputs.size() == 1 ? inputs[0] : g.op("concat", inputs, {{"axis", -1}}))});
  Values qkv = apart(g, inputs);
  for (std::size_t i = 0; i < separate.size(); ++i) qkv[i] = apply(separate.at(i), qkv[i]);
  return qkv;
}

/// The logarithm of the share of each memory that a token leaves.
Value log_decay(Graph& g, Value projection) {
  const Sizes sizes(g.attributes());
  const auto reshaped = [&](Value x, const Shape& shape) { return g.op("reshape", {x}, {{"shape", shape}}); };
  const Value rate = reshaped(g.op("exp", {g.parameter("log_rate")}), {sizes.heads, 1});
  const auto at_rate = [&](Value x) {
    return reshaped(g.op("multiply", {reshaped(x, {0, 0, sizes.heads, -1}), rate}), {0, 0, -1});
  };
  const Value step = g.op("add", {projection, g.parameter("decay_bias")});
  if (const Data& least = g.attributes()["decay_floor"]; !least.is_null())
    return g.op("rescale", {g.op("sigmoid", {at_rate(step)})}, {{"scale", least}});
  return g.op("rescale", {at_rate(g.op("softplus", {step}))}, {{"scale", -1}});
}

/// q, k, v, and the projections strength and decay → each head's result. Keywords go to the op.
Values recur(Graph& g, const Values& inputs, const Data& keywords = {}) {
  if (inputs.size() != 5) throw Error("the arguments do not fit recur(q, k, v, strength, decay)");
  Value strength = g.op("sigmoid", {inputs[3]});
  if (const Data& most = g.attributes()["max_strength"]; !most.is_null())
    strength = g.op("rescale", {strength}, {{"scale", most}});
  const Values results = g.ops(
      "delta_rule", {inputs[2], inputs[1], inputs[0], strength, log_decay(g, inputs[4]), g.state("memory")}, keywords);
  g.update("memory", results[1]);
  return {results[0]};
}

class DeltaNet final : public Layer {
 public:
  std::vector<std::string> attributes() const override {
    return {"hidden",      "heads",           "key_heads",   "key_dim",           "value_dim",
            "taps",        "fused",           "interleaved", "fused_convolution", "activation",
            "epsilon",     "gate_activation", "gate_rank",   "decay_rank",        "decay_per_key",
            "decay_floor", "max_strength",    "padded_rate", "convolution_thirds"};
  }

  void declare(const Data& attributes, Declaration& holds) const override {
    const Sizes sizes(attributes);
    const Dim channels = Dim::fused({sizes.key, sizes.key, sizes.value});
    const Dim decays = sizes.by_head(attributes.flag("decay_per_key") ? sizes.key_width : 1);
    holds.dim("heads", sizes.each_head);
    holds.dim("keys", sizes.key);
    holds.dim("values", sizes.value);
    holds.dim("channels", channels);
    holds.dim("decays", decays);
    holds.dim("one", {1});
    holds.dim("past", {attributes.at("taps").as_count() - 1});

    declare_projections(attributes, channels, decays, holds);
    const auto declare_convolution = [&](const Convolution& roles) {
      holds.parameter(roles.filter, {roles.channels, "one", "taps"});
      holds.state(roles.history, {"past", roles.channels});
    };
    if (attributes.flag("convolution_thirds")) {
      const std::int64_t third = (channels.size + 2) / 3;
      holds.dim("third", {third});
      holds.dim("rest", {channels.size - 2 * third});
      for (const char* role : thirds) holds.parameter(role, {role == thirds.back() ? "rest" : "third", "one", "taps"});
      holds.state(joint.history, {"past", joint.channels});
    } else if (attributes.flag("fused_convolution", true)) {
      declare_convolution(joint);
    } else {
      for (const Convolution& roles : separate) declare_convolution(roles);
    }
    using Names = std::vector<std::string>;
    holds.parameter("log_rate", attributes.flag("padded_rate") ? Names{"one", "one", "heads", "one"} : Names{"heads"});
    holds.parameter("decay_bias", {"decays"});
    for (const char* role : {"log_rate", "decay_bias"}) holds.keep_precision(role);
    holds.state("memory", {"heads", "key_dim", "value_dim"});

    const std::int64_t width = sizes.value.size / sizes.heads;
    holds.child("norm", "norm", {{"epsilon", attributes["epsilon"]}, {"width", width}}, {{"hidden", {width}}});
    holds.child("o", "linear", {}, {{"in", sizes.value}, {"out", {attributes["hidden"].as_count()}}});
  }

  Value forward(Graph& g, Value x) const override {
    const Projected parts = projected(g, x);
    Values operands = convolve(g, parts.qkv);
    operands.insert(operands.end(), {parts.strength, parts.decay});
    const Value heads = g.call("norm", recur(g, operands));
    return g.call("o", {g.op("multiply", {heads, activated(g, parts.gate, "gate_activation")})});
  }

  std::map<std::string, StepFunction> functions() const override {
    return {{"project", project}, {"convolve", convolve}, {"recur", recur}};
  }

  Example example(const Pick& pick) const override {
    const std::int64_t hidden = pick(3, 9);
    const std::int64_t key_heads = pick(1, 3);
    Data all{{"hidden", hidden}, {"key_heads", key_heads}, {"heads", key_heads * pick(1, 3)}, {"taps", pick(1, 4)}};
    for (const char* size : {"key_dim", "value_dim"}) all.set(size, pick(2, 4));
    for (const char* flag : {"fused", "fused_convolution", "padded_rate"}) all.set(flag, pick(0, 1) == 1);
    all.set("convolution_thirds", pick(0, 3) == 0);
    if (pick(0, 1) == 1) all.set("decay_floor", -2);
    if (!all.set("interleaved", pick(0, 2) == 0).as_bool()) {
      all.set("decay_per_key", pick(0, 1) == 1);
      if (pick(0, 1) == 1) all.set(pick(0, 1) == 1 ? "gate_rank" : "decay_rank", pick(1, 3));
    }
    return {{{pick(1, 3), pick(1, 5), hidden}}, all};
  }

 private:
  static void declare_projections(const Data& attributes, const Dim& channels, const Dim& decays, Declaration& holds) {
    const Sizes sizes(attributes);
    const Dim hidden{attributes.at("hidden").as_count()};
    const auto linear = [&](const std::string& role, const Dim& out) {
      Dim in = hidden;
      if (attributes.has(role + "_rank")) {
        in = {attributes[role + "_rank"].as_count()};
        holds.child(role + "_down", "linear", {}, {{"in", hidden}, {"out", in}});
      }
      holds.child(role, "linear", {}, {{"in", in}, {"out", out}});
    };
    if (attributes.flag("interleaved")) {
      if (attributes.flag("decay_per_key") || attributes.has("decay_rank") || attributes.has("gate_rank")) {
        throw Error("interleaved projections cannot have `decay_per_key`, `decay_rank` or `gate_rank`",
                    {.where = attributes["interleaved"].origin()});
      }
      // Each key head lies with the value heads that use it.
      linear("qkv_gate", Dim::fused({sizes.key, sizes.key, sizes.value, sizes.value}, sizes.key_heads));
      linear("strength_decay", Dim::fused({sizes.each_head, sizes.each_head}, sizes.key_heads));
      return;
    }
    if (attributes.flag("fused")) {
      linear("qkv", channels);
    } else {
      linear("q", sizes.key);
      linear("k", sizes.key);
      linear("v", sizes.value);
    }
    linear("strength", sizes.each_head);
    linear("decay", decays);
    linear("gate", sizes.value);
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("delta_net", registry) {
  Placements by_heads{{"o", in_mode("row")},        {"log_rate", cut("heads")},  {"decay_bias", cut("decays")},
                      {"decay_down", replicated()}, {"gate_down", replicated()}, {joint.filter, cut(joint.channels)}};
  for (const Convolution& roles : separate) by_heads[roles.filter] = cut(roles.channels);
  for (const char* role : {"q", "k", "v", "qkv", "strength", "decay", "gate", "qkv_gate", "strength_decay"})
    by_heads[role] = in_mode("col");
  std::vector<std::string> roles;
  for (const auto& placed : by_heads) roles.push_back(placed.first);
  registry.add_layer<DeltaNet>("delta_net", roles).pattern("tp1d", "heads", by_heads);
}
