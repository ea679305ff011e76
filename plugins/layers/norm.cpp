// RMS and layer normalisation over the last dim. The gain is `offset` + weight. With `width`, each stretch of so many
// features, such as a head, is normalised on its own; a weight of that length then serves them all.
// With `spans_ranks`, features that are cut stay so, and one small all-reduce joins the groups that lie on several
// ranks.
#include <shardwright/plugin.hpp>

namespace {
using namespace shardwright;

class Norm final : public Layer {
 public:
  std::vector<std::string> attributes() const override {
    return {"hidden", "type", "epsilon", "bias", "offset", "weight", "width", "spans_ranks", "head_dim"};
  }

  void declare(const Data& attributes, Declaration& holds) const override {
    if (attributes.flag("weight", true)) holds.parameter("weight", {"hidden"});
    if (attributes.flag("bias")) holds.parameter("bias", {"hidden"});
  }

  Value forward(Graph& g, Value x) const override {
    const std::string type = g.attributes().text("type", "rms");
    if (type != "rms" && type != "layer")
      throw Error("unknown norm `" + type + "`", {.where = g.attributes()["type"].origin(), .works = "rms or layer"});
    const Shape shape = g.shape(x);
    const std::int64_t width = g.attributes().has("width") ? g.attributes()["width"].as_count() : shape.back();
    const auto last_dims = [&](Value value, const Shape& sizes) {
      Shape target(shape.size() - 1, 0);
      target.insert(target.end(), sizes.begin(), sizes.end());
      return width == shape.back() ? value : g.op("reshape", {value}, {{"shape", target}});
    };
    Value gain = g.has("weight") ? g.parameter("weight") : g.constant({1}, {width});
    if (g.has("weight") && g.attributes().has("offset"))
      gain = g.op("rescale", {gain}, {{"shift", g.attributes()["offset"]}});
    const bool is_shared = g.shape(gain).back() == width;
    const bool is_short = g.has("weight") && g.shape(gain).back() != shape.back();
    if (g.attributes().flag("spans_ranks") && !is_short) {
      const Data groups{{"width", width},
                        {"piece", g.attributes().integer("head_dim", width)},
                        {"centred", type == "layer"},
                        {"epsilon", g.attributes().real("epsilon", 1e-5)}};
      Value y = g.op("norm_by_sums", {x, g.op("norm_sums", {x}, groups)}, groups);
      if (g.has("weight")) y = g.op("multiply", {y, gain});
      return g.has("bias") ? g.op("add", {y, g.parameter("bias")}) : y;
    }
    Value y = g.op(type + "_norm", {last_dims(x, {-1, width}), is_shared ? gain : g.constant({1}, {width})},
                   {{"epsilon", g.attributes().real("epsilon", 1e-5)}});
    if (!is_shared) y = g.op("multiply", {last_dims(y, {-1}), gain});
    if (g.has("bias")) y = g.op("add", {y, g.parameter("bias")});
    return is_shared ? last_dims(y, {-1}) : y;
  }

  Example example(const Pick& pick) const override {
    Example example = Layer::example(pick);
    example.attributes.set("type", pick(0, 1) == 1 ? "rms" : "layer");
    for (const char* flag : {"bias", "spans_ranks"}) example.attributes.set(flag, pick(0, 1) == 1);
    example.attributes.set("epsilon", 0.01);
    return example;
  }
};

/// A norm for each of `heads` stretches of `width` features, with its weight stored under its number.
class HeadNorms final : public Layer {
 public:
  std::vector<std::string> attributes() const override { return {"heads", "width", "type", "epsilon"}; }

  void declare(const Data& attributes, Declaration& holds) const override {
    const std::int64_t heads = attributes.at("heads").as_count();
    if (heads > 65536) throw Error("there are more than 65,536 heads", {.where = attributes["heads"].origin()});
    for (std::int64_t head = 0; head < heads; ++head) holds.parameter(role_of(head), {"width"});
    holds.child("norm", "norm",
                {{"width", attributes.at("width")},
                 {"type", attributes["type"]},
                 {"epsilon", attributes["epsilon"]},
                 {"weight", false}},
                {});
  }

  Value forward(Graph& g, Value x) const override {
    std::vector<Value> gains;
    for (std::int64_t head = 0; g.has(role_of(head)); ++head) gains.push_back(g.parameter(role_of(head)));
    return g.op("multiply", {g.call("norm", {x}), g.op("concat", gains)});
  }

  Example example(const Pick& pick) const override {
    const std::int64_t heads = pick(1, 4);
    const std::int64_t width = pick(2, 4);
    return {{{pick(1, 3), pick(1, 4), heads * width}}, {{"heads", heads}, {"width", width}, {"epsilon", 0.01}}};
  }

 private:
  static std::string role_of(std::int64_t head) { return std::to_string(head) + ".weight"; }
};

}  // namespace

SHARDWRIGHT_PLUGIN("norm", registry) {
  registry.add_layer<HeadNorms>("head_norms", {});
  registry.add_layer<Norm>("norm", {"weight", "bias"})
      .pattern("tp1d", "col", {{"weight", cut("hidden")}, {"bias", cut("hidden")}})
      .default_mode("tp1d", "replicate");
}
