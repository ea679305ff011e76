#include "plan/prediction.hpp"

#include <set>
#include <shardwright/error.hpp>
#include <shardwright/tables.hpp>
#include <shardwright/text.hpp>

#include "model/conventions.hpp"
#include "model/facts.hpp"
#include "model/family.hpp"
#include "model/family_tree.hpp"
#include "model/steps.hpp"
#include "model/tree.hpp"

namespace shardwright {
namespace {

class PredictionLayers {
 public:
  PredictionLayers(Model& model, const Data& config, Assembler& assembler)
      : model_(model),
        config_(config),
        assembler_(assembler),
        known_(conventions_in(assembler.registry())["prediction"]) {}

  void add() {
    const std::vector<std::string> words = known_["paths"].as_texts();
    std::vector<std::string> tensors;
    std::vector<std::string> outermost;
    std::set<std::string> holders;
    for (const auto& entry : assembler_.unclaimed()) {
      const std::string& name = entry.first;
      bool is_inside = false;
      for (std::size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', dot + 1)) {
        const std::string path = name.substr(0, dot);
        if (!is_inside && (ends_like_any(words, path) || is_spare_block(path))) {
          is_inside = true;
          if (!contains(outermost, path)) outermost.push_back(path);
        }
        if (is_inside) holders.insert(path);
      }
      if (is_inside) tensors.push_back(name);
    }
    if (tensors.empty()) return;
    record(std::move(outermost));
    description_ = assembler_.registry().get<Family>(model_.family).resolved(assembler_.registry());
    for (const auto& [role, list] : description_["model"]["modules"].as_table()) {
      const auto blocks = std::dynamic_pointer_cast<ModuleList>(model_.root->by_role(role));
      if (!blocks) continue;
      for (const auto& part : description_["blocks"][list.text("kind")]["modules"].as_table()) {
        const std::vector<std::int64_t> examples = unlike_examples(*blocks, part.first);
        for (const std::string& path : holders) add_block_part(path, list, part.first, examples);
      }
    }
    for (const std::string& path : holders) add_other_part(path);
    for (const std::string& name : tensors) {
      if (assembler_.unclaimed().contains(name)) place_last(name);
    }
  }

 private:
  void record(std::vector<std::string> paths) {
    FamilyFacts facts = facts_of(*model_.root);
    facts.predictions = std::move(paths);
    FamilySteps steps = *model_.root->steps;
    steps.facts = std::make_shared<const FamilyFacts>(std::move(facts));
    model_.root->steps = std::make_shared<const FamilySteps>(std::move(steps));
  }

  /// One past the config's count, in a list that the family says may have such, or in which the first such has a mark.
  bool is_spare_block(const std::string& path) {
    const std::size_t dot = path.rfind('.');
    const std::string list = dot == std::string::npos ? "" : path.substr(0, dot);
    const auto blocks = is_digits(path.substr(dot + 1)) ? model_.root->find_as<ModuleList>(list) : nullptr;
    if (!blocks || model_.root->find(path)) return false;
    const std::string first = join_path(list, std::to_string(blocks->children().size()));
    const auto is_stored = [&](const Data& mark) { return assembler_.stores(join_path(first, mark.as_text())); };
    if (!contains(model_.spare_lists, list) && std::ranges::any_of(known_["marks"].as_list(), is_stored))
      model_.spare_lists.push_back(list);
    return contains(model_.spare_lists, list);
  }

  /// The numbers of blocks in which the module `role` differs, the last first.
  static std::vector<std::int64_t> unlike_examples(const ModuleList& blocks, const std::string& role) {
    std::vector<std::int64_t> numbers;
    std::set<std::string> seen;
    for (std::int64_t i = std::ssize(blocks.children()); i-- > 0;) {
      const auto* block = node_as<Module>(*blocks.children()[i].node);
      const auto part =
          block != nullptr && block->is_block ? std::dynamic_pointer_cast<Module>(block->by_role(role)) : nullptr;
      if (part && seen.insert(part->attributes.json() + std::to_string(part->children().size())).second)
        numbers.push_back(i);
    }
    return numbers;
  }

  /// How many tensors `build` takes from those below `path`; 0 if it lacks any, or finds one of another shape.
  template <class Build>
  std::size_t fitting(const std::string& path, const Build& build) const {
    Assembler trial = assembler_.below(path);
    const std::size_t before = trial.unclaimed().size();
    try {
      if (before > 0) build(trial);
      trial.report({}, {});
    } catch (const Error&) {
      return 0;
    }
    return before - trial.unclaimed().size();
  }

  /// Builds the module `role` below `path` as it is in one of the list's blocks: in that which fits the most tensors.
  void add_block_part(const std::string& path, const Data& list, const std::string& role,
                      const std::vector<std::int64_t>& examples) {
    const Data& block = description_["blocks"][list.text("kind")];
    const Data& entry = block["modules"][role];
    const std::vector<std::string> names =
        entry["path"].is_list() ? entry["path"].as_texts() : std::vector{entry.text("path", role)};
    if (std::ranges::none_of(names,
                             [&](const std::string& name) { return assembler_.stores_below(join_path(path, name)); }))
      return;
    const auto build = [&](Assembler& assembler, std::int64_t index) {
      const auto only = [](const std::string& name, Data module) {
        return Data{{"inputs", Data::List{}},
                    {"outputs", Data::List{}},
                    {"steps", Data::List{}},
                    {"modules", Data{{name, std::move(module)}}}};
      };
      Data blocks = description_["blocks"];
      blocks.set("(part)", overlaid(without(block, {"modules", "parameters", "caches"}),
                                    only(role, without(entry, {"tie", "from_first"}))));
      Data alone = without(description_, {"prefix", "inputs"});
      alone.set("blocks", std::move(blocks));
      alone.set("model", only("block", overlaid(without(list, {"count", "spare"}),
                                                {{"kind", "(part)"}, {"path", path}, {"index", index}})));
      return build_tree(alone, config_, assembler).root->find_as<Module>(path);
    };
    std::size_t most = 0;
    std::int64_t best = 0;
    for (const std::int64_t index : examples) {
      const std::size_t taken = fitting(path, [&](Assembler& trial) { build(trial, index); });
      if (taken > most) std::tie(most, best) = std::pair(taken, index);
    }
    if (most == 0) return;
    const std::shared_ptr<Module> holder = build(assembler_, best);
    keep(join_path(path, holder->roles.at(role).path), holder->by_role(role));
  }

  /// The table, the head, the norms and the projection that go with the block.
  void add_other_part(const std::string& path) {
    if (model_.root->find(path) || !assembler_.stores_below(path)) return;
    for (const auto& [name, patterns] : known_["kinds"].as_table()) {
      const std::string kind = assembler_.registry().shipped_name<Layer>(name);
      const auto build = [&](Assembler& assembler) { return assembler.build(path, kind, Data::Table{}, {}, {}); };
      if (ends_like_any(patterns.as_texts(), path) && fitting(path, build) > 0) return keep(path, build(assembler_));
    }
  }

  void keep(const std::string& path, NodePtr node) {
    insert(*model_.root, path, std::move(node));
    place_last(path);
  }

  /// What has a role and follows the blocks goes with the last of them.
  void place_last(const std::string& path) { model_.root->roles[path] = {path}; }

  Model& model_;
  const Data& config_;
  Assembler& assembler_;
  Data known_;
  Data description_;
};

}  // namespace

void add_prediction_layers(Model& model, const Data& config, Assembler& assembler) {
  if (!assembler.unclaimed().empty()) PredictionLayers(model, config, assembler).add();
}

}  // namespace shardwright
