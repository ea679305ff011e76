#include "execute/layer_trial.hpp"

#include <fmt/format.h>

#include "base/text.hpp"
#include "execute/comparison.hpp"
#include "execute/executor.hpp"
#include "model/layer.hpp"
#include "plan/apply_patterns.hpp"
#include "plan/feasibility.hpp"
#include "program/trace.hpp"
#include "registry/blame.hpp"
#include "sharding/spec_data.hpp"
#include "transfer/runs.hpp"

namespace shardwright {
namespace {

constexpr const char* path = "layer";
/// Random weights cancel more than trained ones, so this is looser than verify. A fault is off by the whole value.
constexpr double layer_tolerance = 2e-3;

class ModeTrial {
 public:
  ModeTrial(const Registry& registry, const std::string& kind, const Choice& choice, std::uint32_t seed)
      : registry_(registry), kind_(kind), choice_(choice), pick_(seeded_pick(seed)) {}

  Trial run() {
    try {
      example_ = registry_.get<Layer>(kind_).example(pick_);
      // A layer made of others cuts over their axes.
      for (const std::string& other : registry_.names<Layer>()) {
        if (!registry_.patterns(other).has(choice_.pattern)) continue;
        for (const std::string& axis : registry_.patterns(other).axes(choice_.pattern)) sizes_.set(axis, pick_(1, 3));
      }
      compare_with_whole();
    } catch (const Infeasible&) {
      return {};
    } catch (...) {
      if (const std::string failure = current_failure(); !failure.ends_with(no_forward_pass)) {
        trial_.failure = fmt::format("{}\n  on the mesh {}, with the attributes {}", failure, sizes_.json(),
                                     example_.attributes.json());
      }
    }
    return trial_;
  }

 private:
  HostTensor random_floats(const Shape& shape) {
    HostTensor tensor{shape};
    for (float& value : tensor.as<float>()) value = static_cast<float>(pick_(-1000, 1000)) / 1000;
    return tensor;
  }

  PlannedModel planned(const Data& sizes, const Choices& choices) const {
    Model model{.root = std::make_shared<Module>(), .family = {}, .undescribed = {}};
    model.root->set(path, Assembler(registry_, {}, DType::f32).build(path, kind_, example_.attributes, {}, ""));
    PlannedModel whole = make_plan(model, registry_, {}, {}, nullptr);
    if (sizes.is_null()) return whole;
    ApplyPatterns(registry_, choices, whole.plan.mesh = mesh_from(sizes)).apply("", model.root);
    whole.take_cuts();
    require_feasible(whole, {});
    return whole;
  }

  std::vector<Held> results(const PlannedModel& model) {
    const HostTensor& input = inputs_.at("input");
    const Program program = trace(model, registry_, {.path = path, .inputs = {{"input", input.shape, input.dtype}}});
    Team alone;
    ThreadPool pool(1);
    Memory memory;
    Cluster cluster(model.plan.mesh, alone, pool, memory);
    const auto read = [&](const Parameter& parameter, std::int64_t /*rank*/, const Region& region,
                          std::span<std::byte> out) {
      copy_region(region, DType::f32, whole(parameter.shape()), weights_.at(parameter.name).bytes, region, out);
    };
    Executor executor(cluster, read, false);
    executor.start(program, inputs_);
    executor.advance();
    return executor.collect(program.outputs.front().second);
  }

  void compare_with_whole() {
    const PlannedModel sharded = planned(sizes_, {.by_kind = {}, .rules = {{path, kind_, choice_, {}}}});
    trial_.was_cut = sharded.plan.mesh.ranks() > 1;
    for (const PlannedTensor& tensor : sharded.plan.tensors) {
      weights_.emplace(tensor.name, random_floats(tensor.shape));
      trial_.size += count(tensor.shape) * sharded.plan.mesh.ranks();
    }
    HostTensor& input = inputs_["input"] = random_floats(example_.inputs.at(0));
    if (example_.ids.contains(0)) {
      input = {input.shape, DType::i64};
      for (std::int64_t& id : input.as<std::int64_t>()) id = pick_(0, example_.ids.at(0) - 1);
    }
    const HostTensor expected = std::move(results(planned({}, {})).front().values);
    const Comparison found = compare(results(sharded), expected, layer_tolerance);
    if (found.agrees()) return;
    throw Error(fmt::format("on an input of shape {}, element {} on rank {} is off by {:.3g}", bracketed(input.shape),
                            bracketed(found.index), found.rank, found.error));
  }

  const Registry& registry_;
  const std::string& kind_;
  const Choice& choice_;
  Pick pick_;
  Example example_;
  Data sizes_;
  Inputs weights_;
  Inputs inputs_;
  Trial trial_;
};

}  // namespace

Trial try_mode(const Registry& registry, const std::string& kind, const std::string& pattern, const std::string& mode,
               std::uint32_t seed) {
  return ModeTrial(registry, kind, {.pattern = pattern, .mode = mode}, seed).run();
}

}  // namespace shardwright
