// Strategies that a stranger might write, good and bad.
#include <algorithm>
#include <shardwright/plugin.hpp>
#include <shardwright/strategy.hpp>
#include <stdexcept>

namespace {
using namespace shardwright;

/// Tries every mode of each layer in turn, and keeps the one that leaves the least on the fullest rank.
class Leanest final : public Strategy {
 public:
  Modes choose(const Registry& registry, const Model& model, const Mesh& mesh, const Choices& choices) const override {
    const auto fullest = [&](const Modes& candidate) {
      try {
        return std::ranges::max(bytes_per_rank(plan(registry, model, mesh, choices, candidate)));
      } catch (const Infeasible&) {
        return INT64_MAX;
      }
    };
    Modes best;
    for (const auto& entry : registry.get<Strategy>("default").choose(registry, model, mesh, {})) {
      for (const std::string& mode : registry.patterns(model.root->find_as<Module>(entry.first)->kind).modes("tp1d")) {
        Modes candidate = best;
        candidate[entry.first] = {.mode = mode};
        if (fullest(candidate) < fullest(best)) best = std::move(candidate);
      }
    }
    return best;
  }
};

/// Gives the one choice that its options spell out.
class Told final : public Strategy {
 public:
  std::vector<std::string> options() const override { return {"path", "mode", "batch"}; }

  Modes choose(const Registry& /*registry*/, const Model& /*model*/, const Mesh& /*mesh*/,
               const Choices& choices) const override {
    if (!choices.strategy_options.has("path")) throw std::runtime_error("nobody told it anything");
    return {{choices.strategy_options.text("path"), {.mode = choices.strategy_options.text("mode")}}};
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("strategies", registry) {
  registry.add<Leanest>("leanest");
  registry.add<Told>("told");
}
