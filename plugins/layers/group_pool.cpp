// Pools each `group` of tokens into one row of `width` features, at the group's last token. Its state is the tokens of
// the unfinished group. It takes the values, and if it is `gated` also their logits and a bias for each place.
#include <shardwright/checked.hpp>
#include <shardwright/plugin.hpp>

namespace {
using namespace shardwright;

class GroupPool final : public Layer {
 public:
  std::vector<std::string> attributes() const override { return {"width", "group", "gated", "overlap"}; }

  void declare(const Data& attributes, Declaration& holds) const override {
    const std::int64_t spans = attributes.flag("overlap") ? 2 : 1;
    holds.dim("past", {checked_multiply(attributes.at("group").as_count(), spans)});
    holds.dim("features",
              {checked_multiply(attributes.at("width").as_count(), attributes.flag("gated") ? 2 * spans : spans)});
    holds.state("history", {"past", "features"});
  }

  Value forward(Graph& g, Value x) const override {
    const bool is_gated = g.attributes().flag("gated");
    const std::vector<Value> given = g.inputs();
    if (given.size() != (is_gated ? 3U : 1U))
      throw Error(is_gated ? "it is `gated`, so it takes values, logits and a bias" : "it takes one input");
    std::vector<Value> inputs{is_gated ? g.op("concat", {x, given[1]}, {{"axis", -1}}) : x, g.state("history")};
    if (is_gated) inputs.push_back(given[2]);
    const std::vector<Value> results =
        g.ops("pool_groups", inputs, {{"group", g.attributes()["group"]}, {"overlap", g.attributes().flag("overlap")}});
    g.update("history", results[1]);
    return results[0];
  }

  Example example(const Pick& pick) const override {
    const std::int64_t width = pick(1, 4);
    const std::int64_t spans = pick(1, 2);
    return {{{pick(1, 3), pick(2, 8), spans * width}},
            {{"width", width}, {"group", pick(1, 3)}, {"overlap", spans == 2}}};
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("group_pool", registry) { registry.add_layer<GroupPool>("group_pool", {}); }
