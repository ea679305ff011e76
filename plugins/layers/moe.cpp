// A mixture of experts: a router picks some for each token, and a shared expert may see all tokens.
#include <shardwright/plugin.hpp>
#include <shardwright/tables.hpp>

namespace {
using namespace shardwright;

using Keys = std::vector<std::string>;
using Values = std::vector<Value>;

/// The entries of a table that are given, among `keys`.
Data picked(const Data& table, const Keys& keys) {
  Data some = Data::Table{};
  for (const std::string& key : keys) {
    if (table.has(key)) some.set(key, table[key]);
  }
  return some;
}

/// A child's attributes, with the checkpoint's names for its own parts.
Data named(Data attributes, const Data& parent, const Keys& parts) {
  attributes.set("names", picked(parent["names"], parts));
  return attributes;
}

void require_inputs(const Values& inputs, std::size_t least, const std::string& form) {
  if (inputs.size() < least) throw Error("there are too few arguments for " + form);
}

/// x → a logit for each expert
Values logits(Graph& g, const Values& inputs, const Data& keywords) {
  keywords.allow_only({});
  Value y = g.op("matmul", {inputs.front(), g.parameter("weight")}, {{"trans_y", true}});
  if (g.has("bias")) y = g.op("add", {y, g.parameter("bias")});
  const double cap = g.attributes().real("softcap", 0);
  if (cap <= 0) return {y};
  return {g.op("rescale", {g.op("tanh", {g.op("rescale", {y}, {{"scale", 1 / cap}})})}, {{"scale", cap}})};
}

/// logits, and perhaps a correction or the experts that are `given` → each expert's weight
Values weigh(Graph& g, Values inputs, const Data& keywords) {
  keywords.allow_only({});
  Data options = g.attributes();
  if (g.has("correction") && inputs.size() == 1) inputs.push_back(g.parameter("correction"));
  // Some checkpoints keep the correction as one row.
  if (inputs.size() == 2 && !options.flag("given") && g.shape(inputs[1]).size() > 1)
    inputs[1] = g.op("reshape", {inputs[1]}, {{"shape", Shape{-1}}});
  if (const std::string score = options.text("score", "softmax"); score != "softmax" && score != "sigmoid") {
    inputs[0] = g.op("elementwise_unary", {inputs[0]}, {{"function", options["score"]}});
    options.set("score", "linear");
  }
  return {g.op("route", inputs, options)};
}

/// Yields each expert's weight for each token.
class Router final : public Layer {
 public:
  std::vector<std::string> attributes() const override {
    return {"hidden", "experts",    "top_k",      "bias",      "correction", "score",     "normalise", "scale",
            "groups", "top_groups", "group_best", "least_sum", "softcap",    "by_logits", "given",     "margin"};
  }

  void declare(const Data& attributes, Declaration& holds) const override {
    holds.parameter("weight", {"experts", "hidden"});
    for (const char* role : {"bias", "correction"}) {
      if (attributes.flag(role)) holds.parameter(role, {"experts"});
    }
    // Its values lie close together, and their differences choose the experts.
    if (attributes.flag("correction")) holds.keep_precision("correction");
  }

  Value forward(Graph& g, Value x) const override {
    Values inputs = g.inputs();
    inputs[0] = logits(g, {x}, {}).front();
    return weigh(g, inputs, {}).front();
  }

  std::map<std::string, StepFunction> functions() const override { return {{"logits", logits}, {"weigh", weigh}}; }

  Example example(const Pick& pick) const override {
    Example example = Layer::example(pick);
    example.attributes.set("top_k", pick(1, 2));
    return example;
  }
};

/// x, and perhaps what the router is `given` → each expert's weight. A `correction` beside the router is handed to it.
Values choose(Graph& g, Values inputs, const Data& keywords) {
  keywords.allow_only({});
  if (g.has("correction") && inputs.size() == 1) inputs.push_back(g.parameter("correction"));
  return {g.call("router", inputs)};
}

/// weights, x → the weighted sum of the experts' results, still partial. `weigh_inputs` weighs what they are given.
Values mix(Graph& g, const Values& inputs, const Data& keywords) {
  keywords.allow_only({"weigh_inputs"});
  require_inputs(inputs, 2, "mix(weights, x)");
  Data out{{"top_k", g.attributes()["top_k"]}};
  Data back;
  if (keywords.flag("weigh_inputs")) {
    out.set("weighted", true);
    back.set("weighted", false);
  }
  const Value x = g.has("latent_down") ? g.call("latent_down", {inputs[1]}) : inputs[1];
  const Value y = g.op("combine", {inputs[0], g.call("experts", {g.op("dispatch", {inputs[0], x}, out)})}, back);
  return {g.has("latent_up") ? g.call("latent_up", {y}) : y};
}

/// y, x → y plus what the shared expert, if there is one, makes of x. One reduction then serves both.
Values add_shared(Graph& g, const Values& inputs, const Data& keywords) {
  keywords.allow_only({});
  require_inputs(inputs, 2, "add_shared(y, x)");
  if (!g.has("shared")) return {inputs[0]};
  Value shared = g.call("shared", {inputs[1]});
  if (g.has("shared_gate"))
    shared = g.op("multiply_partial", {shared, g.op("sigmoid", {g.call("shared_gate", {inputs[1]})})});
  return {g.op("add_partial", {inputs[0], shared})};
}

class Moe final : public Layer {
 public:
  std::vector<std::string> attributes() const override {
    return {"hidden",     "experts",   "top_k",           "router",      "width", "shared_width", "shared_gate",
            "activation", "stacked",   "fused",           "interleaved", "bias",  "transposed",   "limit",
            "up_offset",  "sharpness", "limit_activated", "gated",       "latent"};
  }

  void declare(const Data& attributes, Declaration& holds) const override {
    attributes["router"].allow_only(Router().attributes());
    Data router = attributes["router"];
    for (const char* key : {"hidden", "experts", "top_k"}) router.set(key, attributes.at(key));
    holds.child("router", "router", named(router, attributes, {"correction"}), {});

    const Keys parts{"gate", "up", "gate_up", "down", "gate_bias", "up_bias", "gate_up_bias", "down_bias"};
    Data each = picked(attributes, {"hidden", "width", "activation", "fused", "interleaved", "bias", "transposed",
                                    "limit", "up_offset", "sharpness", "limit_activated"});
    each.set("gated", attributes.flag("gated", true));
    // A stack is fused, whatever the shared expert is.
    Data all = named(attributes.flag("stacked") ? without(each, {"fused"}) : each, attributes, parts);
    all.set("experts", attributes["experts"]);
    if (attributes.has("latent")) {
      const Data& latent = attributes["latent"];
      all.set("hidden", latent);
      holds.child("latent_down", "linear", {{"in", attributes["hidden"]}, {"out", latent}}, {});
      holds.child("latent_up", "linear", {{"in", latent}, {"out", attributes["hidden"]}, {"keeps_partial", true}}, {});
    }
    holds.child("experts", attributes.flag("stacked") ? "stacked_experts" : "experts", all, {});

    if (attributes.integer("shared_width", 0) == 0) return;
    each.set("width", attributes["shared_width"]);
    holds.child("shared", "mlp", named(each, attributes, parts), {});
    if (attributes.flag("shared_gate"))
      holds.child("shared_gate", "linear", {{"in", attributes["hidden"]}, {"out", 1}}, {});
  }

  Value forward(Graph& g, Value x) const override {
    const Value weights = choose(g, g.inputs(), {}).front();
    return add_shared(g, {mix(g, {weights, x}, {}).front(), x}, {}).front();
  }

  std::map<std::string, StepFunction> functions() const override {
    return {{"choose", choose}, {"mix", mix}, {"add_shared", add_shared}};
  }

  Example example(const Pick& pick) const override {
    const std::int64_t hidden = pick(3, 6);
    return {{{pick(1, 3), pick(1, 4), hidden}},
            {{"hidden", hidden},
             {"experts", pick(2, 9)},
             {"top_k", pick(1, 2)},
             {"width", pick(1, 7)},
             {"shared_width", pick(0, 4)},
             {"shared_gate", pick(0, 1) == 1},
             {"activation", "silu"},
             {"gated", pick(0, 3) > 0},
             {"latent", pick(0, 2) == 0 ? Data(pick(2, 4)) : Data()},
             {"stacked", pick(0, 1) == 1}}};
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("moe", registry) {
  registry.add_layer<Router>("router", {});
  Patterns& table = registry.add_layer<Moe>("moe", {"experts", "shared", "shared_gate", "latent_down?", "latent_up?"});
  for (const char* mode : {"width", "whole"})
    table.pattern("tp1d", mode,
                  {{"experts", in_mode(mode)}, {"shared", in_mode("width")}, {"shared_gate", replicated()}});
}
