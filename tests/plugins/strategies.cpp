// Strategies that a stranger might write, good and bad.
#include <algorithm>
#include <shardwright/plugin.hpp>
#include <shardwright/program.hpp>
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

/// The usual modes, but with the MLPs replicated if 8 tokens would otherwise send more than `most_sent` elements.
class Quiet final : public Strategy {
 public:
  std::vector<std::string> options() const override { return {"most_sent"}; }

  Modes choose(const Registry& registry, const Model& model, const Mesh& mesh, const Choices& choices) const override {
    Modes modes = registry.get<Strategy>("default").choose(registry, model, mesh, {});
    const ModelInput& input = model.inputs.front();
    const Program program = trace(registry, model, plan(registry, model, mesh, choices, modes),
                                  {.inputs = {{input.name, input.shape_for(1, 8), input.dtype}}});
    std::int64_t sent = 0;
    for (const Communication& one : communications_of(registry, program)) sent += one.elements;
    if (sent > choices.strategy_options.at("most_sent").as_count())
      std::erase_if(modes, [&](const auto& entry) { return model.root->find_as<Module>(entry.first)->kind == "mlp"; });
    return modes;
  }
};

/// Gives the one choice that its options spell out.
class Told final : public Strategy {
 public:
  std::vector<std::string> options() const override { return {"path", "mode", "batch", "axes", "stride", "unit"}; }

  Modes choose(const Registry& /*registry*/, const Model& /*model*/, const Mesh& /*mesh*/,
               const Choices& choices) const override {
    if (!choices.strategy_options.has("path")) throw std::runtime_error("nobody told it anything");
    const Data& told = choices.strategy_options;
    return {{told.text("path"),
             {.mode = told.text("mode"),
              .axes = told["axes"].as_texts(),
              .stride = told["stride"].as_ints(),
              .unit = told.integer("unit", 0)}}};
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("strategies", registry) {
  registry.add<Leanest>("leanest");
  registry.add<Quiet>("quiet");
  registry.add<Told>("told");
}
