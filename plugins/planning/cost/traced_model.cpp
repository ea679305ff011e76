#include "cost/traced_model.hpp"

#include <shardwright/program.hpp>
#include <shardwright/text.hpp>

namespace shardwright::cost {
namespace {

/// Equal for two blocks of one list that compute the same and are cut alike.
std::string sort_of(const std::string& path, const Module& block, const std::vector<Rule>& rules) {
  std::string text = without_numbers(path);
  const auto describe = [&](const std::string& below, const Node& node) {
    text += below.substr(path.size());
    if (const auto* module = dynamic_cast<const Module*>(&node)) text += module->kind + module->attributes.json();
    if (const auto* parameter = dynamic_cast<const Parameter*>(&node)) text += bracketed(parameter->shape());
    for (const Rule& rule : rules) text += path_matches(rule.match, below) ? '+' : '-';
  };
  describe(path, block);
  walk(path, block, [&](const std::string& below, const NodePtr& node) {
    describe(below, *node);
    return true;
  });
  return text;
}

/// The mode, if the kind has one, that deals a single dim over both ep and tp.
std::string mode_over_ep_and_tp(const Patterns& table) {
  if (!table.has(Patterns::default_pattern)) return {};
  for (const std::string& mode : table.modes(Patterns::default_pattern)) {
    for (const auto& [role, placement] : table.placements(Patterns::default_pattern, mode)) {
      for (const Placement::DimCut& cut : placement.cuts) {
        if (contains(cut.axes, "ep") && contains(cut.axes, "tp")) return mode;
      }
    }
  }
  return {};
}

bool keeps_experts_whole(const ParallelConfig& layout) { return layout.tp > 1 && layout.expert_tp() == 1; }

}  // namespace

Data cut_settings(const ParallelConfig& layout, const Registry& registry, const Data& patterns) {
  Data modes = patterns.as_table();
  for (const std::string& kind :
       keeps_experts_whole(layout) ? registry.all_names<Layer>() : std::vector<std::string>{}) {
    if (const std::string mode = mode_over_ep_and_tp(registry.patterns(kind)); !mode.empty()) modes.set(kind, mode);
  }
  return {{"mesh", {{"tp", layout.tp}, {"ep", layout.ep_over_dp()}}}, {"patterns", std::move(modes)}};
}

TracedModel::TracedModel(const Registry& registry, const Data& config, const std::string& family, Data settings)
    : registry_(registry), settings_(std::move(settings)) {
  Data plain = config;
  plain.set("quantization_config", {});
  const Choices choices = read_choices(registry, settings_);
  model_ = build_model(registry, plain, family, choices);
  mutate(model_, registry, settings_["mutator"]);
  keep_one_block_of_each_sort(choices.rules);
  if (samples_.empty()) throw Error("the model has no blocks to estimate", {.where = config.origin()});
}

void TracedModel::keep_one_block_of_each_sort(const std::vector<Rule>& rules) {
  std::map<std::string, std::size_t> segments;
  std::map<std::string, std::shared_ptr<ModuleList>> shortened;
  for (const std::string& path : blocks_of(model_)) {
    const auto block = model_.root->find_as<Module>(path);
    const auto [entry, is_new] = segments.emplace(sort_of(path, *block, rules), samples_.size() + 1);
    segment_of_block_.push_back(entry->second);
    if (!is_new) continue;
    samples_.push_back(path);
    const std::size_t dot = path.rfind('.');
    auto& list = shortened[path.substr(0, dot)];
    if (!list) list = std::make_shared<ModuleList>();
    list->set(path.substr(dot + 1), block);
  }
  for (const auto& [path, list] : shortened) {
    const std::size_t dot = path.rfind('.');
    const auto parent = dot == std::string::npos ? model_.root : model_.root->find_as<Branch>(path.substr(0, dot));
    parent->set(path.substr(dot + 1), list);
  }
}

TracedModel::Key TracedModel::key_of(const ParallelConfig& layout, std::int64_t seq) {
  return {layout.tp, layout.cp, layout.ep_over_dp(), keeps_experts_whole(layout), layout.sequence_parallel, seq};
}

const Plan& TracedModel::plan_for(const ParallelConfig& layout) {
  Data settings = cut_settings(layout, registry_, settings_["patterns"]);
  settings.set("mesh", settings["mesh"]).set("cp", layout.cp);
  settings.set("rule", settings_["rule"]);
  settings.set("strategy", settings_["strategy"]);
  const Choices choices = read_choices(registry_, settings);
  const Mesh mesh = read_mesh(settings);
  // A spec names no sizes, so the last plan's serve on any mesh that can be cut by them, unless a strategy looks at it.
  Data holds_for = settings.has("strategy") ? settings : settings["patterns"];
  if (plan_ && planned_for_ == holds_for) {
    plan_->mesh = mesh;
    require_feasible(model_, *plan_, choices);
    return *plan_;
  }
  plan_ = plan(registry_, model_, mesh, choices);
  planned_for_ = std::move(holds_for);
  return *plan_;
}

const Workload& TracedModel::workload(const ParallelConfig& layout, std::int64_t seq) {
  std::optional<Workload>& known = workloads_[key_of(layout, seq)];
  if (known) return *known;
  const Plan& cut = plan_for(layout);
  TraceOptions options{.sequence_parallel = layout.sequence_parallel};
  // One sequence for each rank.
  for (const ModelInput& input : model_.inputs)
    options.inputs.push_back({input.name, input.shape_for(layout.ep_over_dp(), seq), input.dtype});
  const Program program = trace(registry_, model_, cut, options);
  return known.emplace(workload_of(registry_, program, gradients_of(registry_, model_, program), samples_));
}

const Workload* TracedModel::workload_if_feasible(const ParallelConfig& layout, std::int64_t seq) {
  if (const auto known = workloads_.find(key_of(layout, seq)); known != workloads_.end())
    return known->second ? &*known->second : nullptr;
  try {
    return &workload(layout, seq);
  } catch (const Infeasible&) {
    return nullptr;
  }
}

TracedModel::Totals TracedModel::totals(std::int64_t seq) {
  const Workload& whole = workload({}, seq);
  Totals totals{.parameters = -whole.tied_parameters};
  const auto add = [&](const Segment& segment) {
    totals.parameters += segment.parameters + segment.expert_parameters;
    totals.flops += segment.matmul_flops + segment.attention_flops;
    totals.has_experts |= segment.expert_parameters > 0;
  };
  add(whole.segments.front());
  for (const std::size_t segment : segment_of_block_) add(whole.segments[segment]);
  add(whole.segments.back());
  return totals;
}

}  // namespace shardwright::cost
