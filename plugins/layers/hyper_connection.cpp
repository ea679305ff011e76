// A hyper-connection joins one branch of a block to several residual streams, which lie end to end in the last dim.
// From each token's streams it works out how much of each the branch reads, how much of the branch's result each
// takes, and how they mix. Its weights are small, and are replicated as a norm's are.
#include <shardwright/checked.hpp>
#include <shardwright/plugin.hpp>

namespace {
using namespace shardwright;

using Values = std::vector<Value>;

/// How many numbers there are for reading; with `writes`, for writing; and with `rounds` too, for mixing.
Shape sections(const Data& attributes) {
  const std::int64_t streams = attributes.at("streams").as_count();
  if (!attributes.flag("writes")) return {streams};
  if (!attributes.has("rounds")) return {streams, streams};
  return {streams, streams, checked_multiply(streams, streams)};
}

Values logits_of(Graph& g, Value x) {
  const Value normed =
      g.op("rms_norm", {x, g.constant({1}, {g.shape(x).back()})}, {{"epsilon", g.attributes().real("epsilon", 1e-6)}});
  const Shape sizes = sections(g.attributes());
  Values logits = g.ops("split", {g.op("matmul", {normed, g.parameter("weight")}, {{"trans_y", true}})},
                        {{"axis", -1}, {"sections", sizes}});
  const Values scales = g.ops("split", {g.parameter("scale")}, {{"num", std::ssize(sizes)}});
  const Values biases = g.ops("split", {g.parameter("bias")}, {{"sections", sizes}});
  for (std::size_t i = 0; i < logits.size(); ++i)
    logits[i] = g.op("add", {g.op("multiply", {logits[i], scales[i]}), biases[i]});
  return logits;
}

Value sigmoid(Graph& g, Value x, const Data& rescaling) {
  return g.op("rescale", {g.op("elementwise_unary", {x}, {{"function", "sigmoid"}})}, rescaling);
}

Value read(Graph& g, Value x, Value logits) {
  return g.op("mix_streams", {x, sigmoid(g, logits, {{"shift", g.attributes().real("floor", 0)}})},
              {{"from", g.attributes()["streams"]}});
}

/// The streams → the branch's input, the mixed streams, and the share of the branch's result that each takes.
Values branch(Graph& g, const Values& inputs, const Data& keywords) {
  keywords.allow_only({});
  const Data& attributes = g.attributes();
  if (!attributes.flag("writes")) throw Error("only a hyper-connection that `writes` can branch");
  const Data& streams = attributes["streams"];
  Value x = inputs.front();
  const Values logits = logits_of(g, x);
  const Value y = read(g, x, logits[0]);
  if (attributes.has("rounds")) {
    const Value weights =
        g.op("sinkhorn", {logits[2]},
             {{"size", streams}, {"rounds", attributes["rounds"]}, {"epsilon", attributes.real("floor", 0)}});
    x = g.op("mix_streams", {x, weights}, {{"from", streams}, {"to", streams}});
  }
  return {y, x, sigmoid(g, logits[1], {{"scale", 2}})};
}

class HyperConnection final : public Layer {
 public:
  std::vector<std::string> attributes() const override {
    return {"hidden", "streams", "writes", "rounds", "epsilon", "floor"};
  }

  void declare(const Data& attributes, Declaration& holds) const override {
    const Shape sizes = sections(attributes);
    std::int64_t logits = 0;
    for (const std::int64_t size : sizes) logits = checked_add(logits, size);
    holds.dim("in", {checked_multiply(sizes.front(), attributes.at("hidden").as_count())});
    holds.dim("logits", {logits});
    holds.dim("sections", {std::ssize(sizes)});
    holds.parameter("weight", {"logits", "in"});
    holds.parameter("bias", {"logits"});
    holds.parameter("scale", {"sections"});
    for (const char* role : {"bias", "scale"}) holds.keep_precision(role);
  }

  /// Only reads, as the end of a model does.
  Value forward(Graph& g, Value x) const override { return read(g, x, logits_of(g, x).front()); }

  std::map<std::string, StepFunction> functions() const override { return {{"branch", branch}}; }

  Example example(const Pick& pick) const override {
    const std::int64_t hidden = pick(2, 6);
    const std::int64_t streams = pick(1, 3);
    return {{{pick(1, 3), pick(1, 4), streams * hidden}},
            {{"hidden", hidden}, {"streams", streams}, {"writes", pick(0, 1) == 1}, {"rounds", pick(1, 3)}}};
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("hyper_connection", registry) { registry.add_layer<HyperConnection>("hyper_connection", {}); }
