#include "execute/layer_trial.hpp"

#include <fmt/format.h>

#include <shardwright/program.hpp>
#include <shardwright/spec_data.hpp>
#include <shardwright/text.hpp>

#include "execute/comparison.hpp"
#include "execute/decoding.hpp"
#include "execute/executor.hpp"
#include "model/assembler.hpp"
#include "model/layer.hpp"
#include "plan/planner.hpp"
#include "registry/blame.hpp"
#include "transfer/runs.hpp"

namespace shardwright {
namespace {

constexpr const char* path = "layer";
/// Random weights cancel more than trained ones, so this is looser than verify. A fault is off by the whole value.
constexpr double layer_tolerance = 2e-3;
/// Rows that no changed token reaches may still be summed in another order.
constexpr double unchanged_tolerance = 1e-5;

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

  /// An axis that the mode leaves idle is no fault here, so this plans as a strategy does its candidates.
  Plan plan_on(const Mesh& mesh, const Choices& choices) const {
    return plan(registry_, model_, mesh, choices, chosen_modes(registry_, model_, mesh, choices));
  }

  HostTensor random_input() {
    if (!example_.ids.contains(0)) return random_floats(example_.inputs.at(0));
    HostTensor input{example_.inputs.at(0), DType::i64};
    for (std::int64_t& id : input.as<std::int64_t>()) id = pick_(0, example_.ids.at(0) - 1);
    return input;
  }

  static TraceOptions options_for(const HostTensor& input) {
    return {.path = path, .inputs = {{"input", input.shape, input.dtype}}};
  }

  /// Returns `use(executor)`, for one that runs all the plan's ranks.
  template <class Use>
  auto on_ranks(const Plan& cut, Use use) {
    ProcessGroup alone;
    ThreadPool pool(1);
    Memory memory;
    Cluster cluster(cut.mesh, alone, pool, memory);
    const auto read = [&](const Parameter& parameter, std::int64_t /*rank*/, const Region& region,
                          std::span<std::byte> out) {
      copy_region(region, DType::f32, whole(parameter.shape()), weights_.at(parameter.name).bytes, region, out);
    };
    Executor executor(cluster, registry_, *model_.root, read, false);
    return use(executor);
  }

  std::vector<Held> results(const Plan& cut, const HostTensor& input) {
    const Program program = trace(registry_, model_, cut, options_for(input));
    const Inputs inputs{{"input", input}};
    return on_ranks(cut, [&](Executor& executor) {
      executor.start(program, inputs);
      executor.advance();
      return executor.collect(program.outputs.front().second);
    });
  }

  void compare_with_whole() {
    model_.root->set(path, Assembler(registry_, {}, DType::f32).build(path, kind_, example_.attributes, {}, ""));
    const Plan sharded = plan_on(mesh_from(sizes_), {.rules = {{path, kind_, choice_}}});
    trial_.was_cut = sharded.mesh.ranks() > 1;
    for (const PlannedTensor& tensor : sharded.tensors) {
      weights_.emplace(tensor.name, random_floats(tensor.shape));
      trial_.size += count(tensor.shape) * sharded.mesh.ranks();
    }
    const HostTensor input = random_input();
    const Plan uncut = plan_on({}, {});
    const HostTensor expected = std::move(results(uncut, input).front().values);
    require_agreement(compare(results(sharded, input), expected, layer_tolerance), input, "");
    if (decodes(uncut, input, expected)) compare_with_full_pass(sharded, input);
  }

  /// A layer that keeps state says that it decodes. So must one whose first token does not depend on the later ones,
  /// unless it takes sequences of one length only.
  bool decodes(const Plan& uncut, const HostTensor& input, const HostTensor& output) {
    const bool is_sequence = input.shape.size() >= (input.dtype == DType::i64 ? 2U : 3U) && output.shape.size() >= 2;
    if (!is_sequence || input.shape[1] < 2 || output.shape[1] != input.shape[1] || output.dtype != DType::f32)
      return false;
    const HostTensor start = tokens_of(input, 0, 1);
    TraceOptions options = options_for(input);
    options.capacity = input.shape[1];
    if (!trace(registry_, model_, uncut, options).states.empty()) return true;
    try {
      const Program step = trace(registry_, model_, uncut, options_for(start));
      if (step.values[step.outputs.front().second].shape.at(1) != 1) return false;
    } catch (const Error&) {
      return false;
    }
    HostTensor other = random_input();
    copy_region(whole(start.shape), start.dtype, whole(start.shape), start.bytes, whole(other.shape), other.bytes);
    const HostTensor first = tokens_of(results(uncut, other).front().values, 0, 1);
    return other.bytes != input.bytes &&
           compare({{0, whole(first.shape), first}}, tokens_of(output, 0, 1), unchanged_tolerance).agrees();
  }

  void compare_with_full_pass(const Plan& cut, const HostTensor& input) {
    const std::int64_t prompt = pick_(1, input.shape[1] - 1);
    const auto traced = [&](const TraceOptions& options) { return trace(registry_, model_, cut, options); };
    const std::vector<ModuleComparison> modules = on_ranks(cut, [&](Executor& executor) {
      return compare_decoding(executor, traced, options_for(input), input, prompt,
                              [](double /*terms*/) { return layer_tolerance; });
    });
    for (const ModuleComparison& module : modules) {
      require_agreement(
          module.comparison, input,
          fmt::format("decoding after a prompt of {} differs from one full pass, so {} forgets its history: ", prompt,
                      module.path == path ? "it" : "it, or its part " + module.path + ","));
    }
  }

  static void require_agreement(const Comparison& found, const HostTensor& input, const std::string& context) {
    if (found.agrees()) return;
    throw Error(fmt::format("{}on an input of shape {}, element {} on rank {} is off by {:.3g}", context,
                            bracketed(input.shape), bracketed(found.index), found.rank, found.error));
  }

  const Registry& registry_;
  const std::string& kind_;
  const Choice& choice_;
  Pick pick_;
  Example example_;
  Model model_{std::make_shared<Module>()};
  Data sizes_;
  Inputs weights_;
  Trial trial_;
};

}  // namespace

Trial try_mode(const Registry& registry, const std::string& kind, const std::string& pattern, const std::string& mode,
               std::uint32_t seed) {
  return ModeTrial(registry, kind, {.pattern = pattern, .mode = mode}, seed).run();
}

}  // namespace shardwright
