// Selective state-space layers: Mamba-2's (Dao and Gu, 2024), which is cut by heads, and Mamba's (Gu and Dao, 2023),
// which is cut by channels. Each keeps a memory of fixed size, beside its convolution's history.
#include <array>
#include <cmath>
#include <shardwright/plugin.hpp>

namespace {
using namespace shardwright;
using Values = std::vector<Value>;

Values split(Graph& g, Value x, const Shape& sections) {
  return g.ops("split", {x}, {{"axis", -1}, {"sections", sections}});
}

Value gated(Graph& g, Value y, Value gate) { return g.op("multiply", {y, g.op("silu", {gate})}); }

/// Runs the recurrence, and keeps its memory for the next step.
Value scan(Graph& g, Value x, Value step, Value write, Value read) {
  const Value rate = g.op("rescale", {g.op("exp", {g.parameter("log_rate")})}, {{"scale", -1}});
  const Values results =
      g.ops("selective_scan", {x, step, rate, write, read, g.parameter("skip"), g.state("memory")}, {});
  g.update("memory", results[1]);
  return results[0];
}

/// What both layers have around their recurrence.
void declare_outer_parts(const Data& attributes, const Dim& projected, const Dim& convolved, const Dim& inner,
                         Declaration& holds) {
  const Dim hidden{attributes.at("hidden").as_count()};
  holds.child("input", "linear", {{"bias", attributes.flag("bias")}}, {{"in", hidden}, {"out", projected}});
  holds.child("convolution", "causal_convolution",
              {{"taps", attributes.at("taps")},
               {"bias", attributes.flag("convolution_bias")},
               {"activation", attributes.has("activation") ? attributes["activation"] : Data("silu")}},
              {{"channels", convolved}});
  holds.child("output", "linear", {{"bias", attributes.flag("out_bias", attributes.flag("bias"))}},
              {{"in", inner}, {"out", hidden}});
}

/// The heads of a group write and read their memories with the same vectors.
struct Heads {
  Dim heads;
  Dim inner;
  Dim group;
  std::int64_t groups;

  explicit Heads(const Data& attributes)
      : heads(Dim::of_units(attributes.at("heads").as_count(), 1, "heads")),
        inner(Dim::of_units(heads.size, attributes.at("head_dim").as_count(), "heads")),
        groups(attributes.has("groups") ? attributes["groups"].as_count() : 1) {
    if (heads.size % groups != 0) {
      throw Error(
          std::to_string(heads.size) + " heads cannot be shared equally among " + std::to_string(groups) + " groups",
          {.where = attributes["groups"].origin()});
    }
    group = Dim::following(heads, groups, attributes.at("state_size").as_count());
  }
};

/// x → gate, values, write, read, step
Values project(Graph& g, const Values& inputs, const Data& keywords) {
  keywords.allow_only({});
  const Heads dims(g.attributes());
  return split(g, g.call("input", {inputs.front()}),
               {dims.inner.size, dims.inner.size, dims.group.size, dims.group.size, dims.heads.size});
}

/// values, write and read, apart or end to end; step → each head's result
Values recur(Graph& g, const Values& inputs, const Data& keywords) {
  keywords.allow_only({});
  if (inputs.size() != 2 && inputs.size() != 4)
    throw Error("the arguments do not fit recur(values, write, read, step)");
  const Heads dims(g.attributes());
  const Value joined =
      inputs.size() == 2 ? inputs[0] : g.op("concat", {inputs[0], inputs[1], inputs[2]}, {{"axis", -1}});
  const Values parts = split(g, g.call("convolution", {joined}), {dims.inner.size, dims.group.size, dims.group.size});
  Value step = g.op("softplus", {g.op("add", {inputs.back(), g.parameter("step_bias")})});
  Data limits;
  if (const double least = g.attributes().real("min_step", 0); least > 0) limits.set("min", least);
  if (const double most = g.attributes().real("max_step", HUGE_VAL); most < HUGE_VAL) limits.set("max", most);
  if (!limits.is_null()) step = g.op("rescale", {step}, limits);
  return {scan(g, parts[0], step, parts[1], parts[2])};
}

/// The heads' results, gate → what `output` takes
Values gate(Graph& g, const Values& inputs, const Data& keywords) {
  keywords.allow_only({});
  if (inputs.size() != 2) throw Error("the arguments do not fit gate(results, gates)");
  if (!g.has("norm")) return {gated(g, inputs[0], inputs[1])};
  if (g.attributes().flag("norm_first")) return {gated(g, g.call("norm", {inputs[0]}), inputs[1])};
  return {g.call("norm", {gated(g, inputs[0], inputs[1])})};
}

class StateSpace final : public Layer {
 public:
  std::vector<std::string> attributes() const override {
    return {"hidden",           "heads",      "head_dim", "groups",   "state_size", "taps",       "bias",   "out_bias",
            "convolution_bias", "activation", "min_step", "max_step", "norm",       "norm_first", "epsilon"};
  }

  void declare(const Data& attributes, Declaration& holds) const override {
    const auto [heads, inner, group, groups] = Heads(attributes);
    declare_outer_parts(attributes, Dim::fused({inner, inner, group, group, heads}), Dim::fused({inner, group, group}),
                        inner, holds);
    holds.dim("heads", heads);
    for (const char* role : {"step_bias", "log_rate", "skip"}) holds.parameter(role, {"heads"});
    if (attributes.flag("norm", true)) {
      holds.child(
          "norm", "norm",
          {{"width", inner.size / groups}, {"spans_ranks", true}, {"epsilon", attributes.real("epsilon", 1e-5)}},
          {{"hidden", inner}});
    }
    holds.state("memory", {"heads", "head_dim", "state_size"});
  }

  Value forward(Graph& g, Value x) const override {
    const Heads dims(g.attributes());
    const Values parts =
        split(g, g.call("input", {x}), {dims.inner.size, dims.inner.size + 2 * dims.group.size, dims.heads.size});
    return g.call("output", gate(g, {recur(g, {parts[1], parts[2]}, {}).front(), parts[0]}, {}));
  }

  std::map<std::string, StepFunction> functions() const override {
    return {{"project", project}, {"recur", recur}, {"gate", gate}};
  }

  Example example(const Pick& pick) const override {
    const std::int64_t hidden = pick(3, 9);
    const std::int64_t groups = pick(1, 3);
    Data all{{"hidden", hidden}, {"groups", groups}, {"heads", groups * pick(1, 4)}, {"epsilon", 0.01}};
    for (const char* size : {"head_dim", "state_size", "taps"}) all.set(size, pick(1, 4));
    for (const char* flag : {"bias", "convolution_bias", "norm", "norm_first"}) all.set(flag, pick(0, 1) == 1);
    if (pick(0, 1) == 1) all.set("max_step", 0.7);
    return {{{pick(1, 3), pick(1, 6), hidden}}, all};
  }
};

/// Each channel has its own step, and a rate for each element of its memory. The steps and the vectors that write and
/// read come from all the channels, so a small sum is reduced before the recurrence.
class ChannelStateSpace final : public Layer {
 public:
  std::vector<std::string> attributes() const override {
    return {"hidden", "channels",         "state_size", "step_rank",     "taps",
            "bias",   "convolution_bias", "activation", "selection_norm"};
  }

  void declare(const Data& attributes, Declaration& holds) const override {
    const Dim channels = Dim::of_units(attributes.at("channels").as_count(), 1, "channels");
    const Dim rank{attributes.at("step_rank").as_count()};
    const Dim size{attributes.at("state_size").as_count()};
    declare_outer_parts(attributes, Dim::fused({channels, channels}), channels, channels, holds);
    holds.child("selection", "linear", {}, {{"in", channels}, {"out", {Dim::fused({rank, size, size}).size}}});
    holds.child("step", "linear", {{"bias", true}}, {{"in", rank}, {"out", channels}});
    if (attributes.has("selection_norm")) {
      attributes["selection_norm"].allow_only({"epsilon", "weight"});
      for (std::size_t i = 0; i < norms.size(); ++i)
        holds.child(norms.at(i), "norm", attributes["selection_norm"], {{"hidden", i == 0 ? rank : size}});
    }
    holds.dim("channels", channels);
    holds.dim("one", {1});
    holds.parameter("log_rate", {"channels", "state_size"});
    holds.parameter("skip", {"channels"});
    holds.state("memory", {"channels", "one", "state_size"});
  }

  Value forward(Graph& g, Value x) const override {
    const auto size = [&](const char* name) { return g.attributes()[name].as_count(); };
    const Values halves = split(g, g.call("input", {x}), {size("channels"), size("channels")});
    const Value values = g.call("convolution", {halves[0]});
    Values chosen =
        split(g, g.call("selection", {values}), {size("step_rank"), size("state_size"), size("state_size")});
    for (std::size_t i = 0; i < norms.size(); ++i) {
      if (g.has(norms.at(i))) chosen[i] = g.call(norms.at(i), {chosen[i]});
    }
    const Value step = g.op("softplus", {g.call("step", {chosen[0]})});
    return g.call("output", {gated(g, scan(g, values, step, chosen[1], chosen[2]), halves[1])});
  }

  Example example(const Pick& pick) const override {
    const std::int64_t hidden = pick(3, 9);
    Data all{{"hidden", hidden}, {"channels", pick(1, 9)}};
    for (const char* size : {"state_size", "step_rank", "taps"}) all.set(size, pick(1, 4));
    for (const char* flag : {"bias", "convolution_bias"}) all.set(flag, pick(0, 1) == 1);
    if (pick(0, 1) == 1) all.set("selection_norm", {{"epsilon", 0.01}, {"weight", pick(0, 1) == 1}});
    return {{{pick(1, 3), pick(1, 6), hidden}}, all};
  }

 private:
  static constexpr std::array norms{"step_norm", "write_norm", "read_norm"};
};

}  // namespace

SHARDWRIGHT_PLUGIN("state_space", registry) {
  const Placement col = in_mode("col");
  const Placement row = in_mode("row");
  registry
      .add_layer<StateSpace>("state_space", {"input", "convolution", "step_bias", "log_rate", "skip", "norm", "output"})
      .pattern("tp1d", "heads",
               {{"input", col},
                {"convolution", col},
                {"step_bias", cut("heads")},
                {"log_rate", cut("heads")},
                {"skip", cut("heads")},
                {"norm", col},
                {"output", row}});
  registry
      .add_layer<ChannelStateSpace>("channel_state_space",
                                    {"input", "convolution", "selection", "step", "log_rate", "skip", "output"})
      .pattern("tp1d", "channels",
               {{"input", col},
                {"convolution", col},
                {"selection", row},
                {"step", col},
                {"log_rate", cut("channels")},
                {"skip", cut("channels")},
                {"output", row}});
}
