// A projection of many heads in two stages: each of `groups` equal stretches of the input goes down to `rank` features
// on its own, and all those go up to `out`. A rank holds the groups that its heads are in.
#include <numeric>
#include <shardwright/checked.hpp>
#include <shardwright/plugin.hpp>

namespace {
using namespace shardwright;

class GroupedLinear final : public Layer {
 public:
  std::vector<std::string> attributes() const override { return {"heads", "head_dim", "groups", "rank", "out"}; }

  void declare(const Data& attributes, Declaration& holds) const override {
    const std::int64_t groups = attributes.at("groups").as_count();
    const std::int64_t heads = attributes.at("heads").as_count();
    const Dim in = Dim::of_units(heads, attributes.at("head_dim").as_count(), "query heads");
    if (in.size % groups != 0) {
      throw Error(
          std::to_string(in.size) + " features cannot be shared equally among " + std::to_string(groups) + " groups",
          {.where = attributes["groups"].origin()});
    }
    // A unit ends where both a head and a group do.
    const std::int64_t units = std::gcd(heads, groups);
    holds.dim("middle", Dim::following(in, units, checked_multiply(groups / units, attributes.at("rank").as_count())));
    holds.dim("each", {in.size / groups});
    holds.parameter("down", {"middle", "each"});
    holds.parameter("up", {"out", "middle"});
  }

  Value forward(Graph& g, Value x) const override {
    return g.op("grouped_product", {x, g.parameter("down"), g.parameter("up")}, {{"heads", g.attributes()["heads"]}});
  }

  Example example(const Pick& pick) const override {
    const std::int64_t heads = pick(1, 6);
    const std::int64_t groups = pick(1, 3);
    return {{{pick(1, 3), pick(1, 4), heads * groups}},
            {{"heads", heads}, {"head_dim", groups}, {"groups", groups}, {"rank", pick(1, 3)}, {"out", pick(1, 6)}}};
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("grouped_linear", registry) {
  Patterns& table = registry.add_layer<GroupedLinear>("grouped_linear", {"down", "up"});
  table.pattern("tp1d", "row", {{"down", cut("middle")}, {"up", cut("middle")}})
      .pattern("tp1d", "col", {{"down", replicated()}, {"up", cut("out")}});
  // Heads lie along these axes of a grid, as they do in `linear`.
  using Axes = std::vector<std::string>;
  for (const auto& [pattern, axes] :
       std::map<std::string, Axes>{{"tp2d", {"y"}}, {"tp2p5d", {"y"}}, {"tp3d", {"y", "z"}}}) {
    table.pattern(pattern, "row", {{"down", cut("middle", axes)}, {"up", cut("middle", axes).cut("out", {"x"})}})
        .pattern(pattern, "col", {{"down", replicated()}, {"up", cut("out", axes).cut("middle", {"x"})}});
  }
  table.batch_axes("tp2p5d", {"z"});
}
