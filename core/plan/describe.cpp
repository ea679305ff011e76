#include "plan/describe.hpp"

#include <fmt/format.h>

#include <shardwright/text.hpp>

#include "model/conventions.hpp"
#include "model/encoder.hpp"
#include "model/family.hpp"
#include "model/reading.hpp"
#include "model/tree.hpp"
#include "plan/prediction.hpp"

namespace shardwright {
namespace {

using Placed = std::vector<std::pair<std::string, NodePtr>>;

/// Stored tensors that are the module's own also set the flag of their name, as a family's `bias = true` does.
Data attributes_for(const Rule& rule, const std::string& path, const Assembler& assembler) {
  Data attributes = rule.attributes.as_table();
  for (const std::string& name : assembler.registry().get<Layer>(rule.kind).attributes()) {
    if (!attributes.has(name) && assembler.unclaimed().contains(join_path(path, name))) attributes.set(name, true);
  }
  return attributes;
}

/// Builds the modules that rules give a kind, outermost first.
Placed build_by_rules(const Module& root, const std::vector<Rule>& rules, Assembler& assembler) {
  std::set<std::string> candidates;
  for (const auto& entry : assembler.unclaimed()) {
    const std::string& name = entry.first;
    for (std::size_t dot = name.find('.'); dot != std::string::npos && !rules.empty(); dot = name.find('.', dot + 1))
      candidates.insert(name.substr(0, dot));
  }
  Placed built;
  for (const std::string& path : candidates) {
    const auto describes = [&](const Rule& rule) { return !rule.kind.empty() && path_matches(rule.match, path); };
    const auto rule = std::find_if(rules.rbegin(), rules.rend(), describes);
    if (rule == rules.rend() || root.find(path) || !assembler.stores_below(path)) continue;
    // A wildcard also matches the modules above the intended ones, which hold none of the layer's tensors.
    Assembler trial = assembler.below(path);
    const std::size_t before = trial.unclaimed().size();
    trial.build(path, rule->kind, attributes_for(*rule, path, assembler), {}, rule->choice.where);
    if (trial.unclaimed().size() == before) continue;
    built.emplace_back(
        path, assembler.build(path, rule->kind, attributes_for(*rule, path, assembler), {}, rule->choice.where));
    assembler.report(fmt::format("the rule at {}", rule->choice.where),
                     "a `match` that leaves these out, or another `kind`");
  }
  return built;
}

/// With no family to say so, the blocks are the modules in the outermost numbered lists.
void mark_blocks(const Module& root) {
  walk("", root, [](const std::string& /*path*/, const NodePtr& node) {
    const auto* list = dynamic_cast<const ModuleList*>(node.get());
    if (list == nullptr) return true;
    for (const Branch::Child& child : list->children()) {
      if (auto* module = dynamic_cast<Module*>(child.node.get())) module->is_block = true;
    }
    return false;
  });
}

/// Where that finds none, the root's own numbered modules serve, and so do numbered lists within the outermost ones.
void mark_sequences(Branch& branch) {
  for (const auto& [name, node] : std::vector(branch.children())) {
    auto* below = dynamic_cast<Branch*>(node.get());
    if (below == nullptr) continue;
    if (!is_digits(name)) {
      mark_sequences(*below);
      continue;
    }
    auto block = std::dynamic_pointer_cast<Module>(node);
    if (block == nullptr) {
      block = std::make_shared<Module>();
      for (const Branch::Child& child : below->children()) block->set(child.name, child.node);
      branch.set(name, block);
    }
    block->is_block = true;
  }
}

/// A type that is not the family's own may tie its head by default, and then its config need not say so.
std::string tying_advice(const Registry& registry, const Model& model, const Data& config) {
  const std::string key = config_key(registry, "tie");
  if (!model.foreign_type || key.empty() || config.has(key)) return {};
  const std::vector<std::string> heads = conventions_in(registry)["vocabulary"]["heads"].as_texts();
  bool lacks_head = false;
  for_each_node<Parameter>(*model.root, [&](const Parameter& parameter) {
    lacks_head = lacks_head || (!parameter.source && ends_like_any(heads, parameter.name));
  });
  return lacks_head ? fmt::format(R"("{}": true in the config, if the head shares the embedding's table; )", key) : "";
}

}  // namespace

Model describe(const Registry& registry, StoredParameters stored, const Data& config, const std::string& family,
               const std::vector<Rule>& rules, StackSizes alike) {
  std::optional<Encoder> encoder;
  if (const Data& scheme = config[config_key(registry, "quantisation")]; !scheme.is_null())
    encoder.emplace(registry, scheme).gather(stored);
  Assembler assembler(registry, std::move(stored), family.empty() ? DType::f32 : config_dtype(registry, config),
                      std::move(alike));
  Model model{.root = std::make_shared<Module>()};
  if (!family.empty()) {
    model = registry.get<Family>(family).build(config, assembler);
    model.family = family;
    assembler.report(fmt::format("{} as the family `{}` reads it", config.origin(), family),
                     tying_advice(registry, model, config) +
                         "the config.json that belongs to these weights; or, to convert them without running them, "
                         "--family none, with [[rule]] entries");
    add_prediction_layers(model, config, assembler);
  }
  Placed rest = build_by_rules(*model.root, rules, assembler);
  for (const auto& [name, parameter] : assembler.unclaimed()) {
    model.undescribed.insert(name);
    if (parameter->encoded) {
      for (const auto& packed : parameter->encoded->tensors) model.undescribed.insert(packed->name);
    }
    rest.emplace_back(name, parameter);
  }
  std::ranges::sort(rest, natural_less, &Placed::value_type::first);
  for (auto& [path, node] : rest) insert(*model.root, path, std::move(node));
  if (family.empty()) mark_blocks(*model.root);
  if (family.empty() && blocks_of(model).empty()) mark_sequences(*model.root);
  if (encoder && !assembler.has_weights()) encoder->choose(*model.root);
  return model;
}

Model build_model(const Registry& registry, const Data& config, const std::string& family, const Choices& choices) {
  registry.get<Family>(family);
  return describe(registry, {}, language_config(registry, config), family, choices.rules);
}

}  // namespace shardwright
