#include "model/family_tree.hpp"

#include <fmt/format.h>

#include <map>
#include <shardwright/error.hpp>
#include <shardwright/limits.hpp>
#include <shardwright/tables.hpp>
#include <shardwright/text.hpp>

#include "model/composition.hpp"
#include "model/family_dims.hpp"
#include "model/family_inputs.hpp"
#include "model/nesting.hpp"
#include "model/prefix.hpp"
#include "model/steps.hpp"
#include "model/tree.hpp"
#include "model/variables.hpp"

namespace shardwright {
namespace {

constexpr int max_nesting_of_blocks = 8;

std::vector<std::string> chosen_names(const std::vector<Expression>& choices, const Data& texts, Variables& variables) {
  std::vector<std::string> names;
  for (std::size_t i = 0; i < choices.size(); ++i) {
    const Expression& chosen = chosen_branch(
        choices[i], [&](const Expression& condition) { return variables.compute(condition, texts.as_list()[i]); });
    if (chosen.kind == Expression::Kind::name) names.push_back(chosen.text);
  }
  return names;
}

/// One that is offered by a choice after the first is left out if no step sets it, as in steps that replace the
/// inherited ones.
std::vector<std::string> outputs_of(const Composition& form, Variables& variables) {
  std::vector<std::string> names = chosen_names(form.outputs, form.description["outputs"], variables);
  const auto is_absent = [&](const std::string& name) {
    const auto is_it = [&](const Expression& one) { return one.kind == Expression::Kind::name && one.text == name; };
    const auto sets_it = [&](const Step& step) { return contains(step.results, name); };
    return !is_model_wide(name) && std::ranges::none_of(form.outputs, is_it) &&
           std::ranges::none_of(form.inputs, is_it) && std::ranges::none_of(*form.steps, sets_it);
  };
  if (!names.empty()) names.erase(std::remove_if(names.begin() + 1, names.end(), is_absent), names.end());
  return names;
}

/// The keys of a module's entry that say where and whether it is, and not what.
const std::vector<std::string>& placing_keys() {
  static const std::vector<std::string> keys{"kind", "path",       "count", "spare", "tie",
                                             "when", "from_first", "like",  "index"};
  return keys;
}

/// The values that the steps take from the config. One that only some choices need may be missing.
Data constants_for(const Composition& form, const Module& module, Variables& variables) {
  Data constants = Data::Table{};
  for (const auto& [name, is_needed] : form.constants) {
    if (std::dynamic_pointer_cast<Parameter>(module.by_role(name))) continue;
    try {
      constants.set(name, variables.lookup(name, false, form.description["steps"]));
    } catch (const MissingKey& missing) {
      if (is_needed || missing.key != name) throw;
    }
  }
  return constants;
}

class TreeBuilder {
 public:
  /// A family inside another lies at `within`, and that many `levels` down.
  TreeBuilder(const Data& description, const Data& config, Assembler& assembler, const std::string& within = {},
              int levels = 0)
      : description_(description),
        config_(config),
        assembler_(assembler),
        outer_roles_(description[outer_roles_key].as_texts()),
        prefix_(description.text("prefix"), block_form(description.at("model")).first_paths(outer_roles_), assembler,
                within, config.has(nested_key) ? description["towers"].as_texts() : std::vector<std::string>{}),
        levels_(levels) {}

  Model build() {
    Variables variables = variables_at({});
    Model model{.root = block(description_["model"], {}, {}, {})};
    model.unsupported = variables.holding(description_["unsupported"]);
    model.leftovers = leftovers();
    model.leftovers_if_zero = variables.holding(description_["leftovers_if_zero"]);
    model.spare_lists = spare_lists_;

    FamilySteps steps = *model.root->steps;
    FamilyFacts facts{.inputs = input_rules(description_["inputs"], steps.inputs, variables),
                      .telling_inputs = variables.holding(description_["telling_inputs"]),
                      .assumed_inputs = assumed_inputs(description_["assumed_inputs"], variables),
                      .towers = undescribed_towers(description_["towers"], *model.root, assembler_),
                      .why_undescribed = description_.text(unwrapped_key),
                      .live = description_["live"]};
    for (const std::string& role : outer_roles_) {
      if (model.root->roles.contains(role)) facts.towers.push_back(model.root->roles.at(role).path);
    }
    for (const InputRule& rule : facts.inputs) {
      if (!rule.is_optional) model.inputs.push_back(rule.input);
    }
    steps.facts = std::make_shared<const FamilyFacts>(std::move(facts));
    model.root->steps = std::make_shared<const FamilySteps>(std::move(steps));
    return model;
  }

 private:
  struct Place {
    std::string path{};
    /// The number of the nearest block of a list, and the path of that list.
    std::int64_t index = 0;
    std::string list{};
    int depth = 0;
  };

  /// What the entries of a block's or a layer's modules can refer to.
  struct Scope {
    Variables variables;
    Dims dims{};
    /// Of a layer: the children that it would have had, and the checkpoint's names for them.
    std::map<std::string, Declared::Child> children{};
    Data names{};
  };

  const Composition& block_form(const Data& block) {
    if (const auto known = forms_.find(&block); known != forms_.end()) return known->second;
    std::vector<std::string> keys = composition_keys();
    keys.emplace_back("attributes");
    without(block, {shipped_steps_key}).allow_only(keys);
    block.at("steps");
    return forms_.try_emplace(&block, block).first->second;
  }

  /// Null if the entry leaves the layer as it is. A key that is among the layer's `attributes` is one of those.
  const Composition* layer_form(const Data& entry, const std::vector<std::string>& attributes) {
    if (const auto known = forms_.find(&entry); known != forms_.end()) return &known->second;
    Data own;
    for (const std::string& key : composition_keys()) {
      if (entry.has(key) && !contains(attributes, key)) own.set(key, entry[key]);
    }
    if (own.is_null()) return nullptr;
    own.set(shipped_steps_key, entry[shipped_steps_key]);
    return &forms_.try_emplace(&entry, std::move(own)).first->second;
  }

  std::string below(const Place& block, const std::string& path) const {
    return block.depth == 0 ? prefix_.locate(path) : path;
  }

  bool stores(const Place& block, const std::string& path) const {
    return assembler_.stores(join_path(block.path, below(block, path)));
  }

  Variables variables_at(const Place& place) const {
    return {description_, config_, place.index, [this, place](const std::string& path) { return stores(place, path); },
            [this, place](const std::string& path) {
              return assembler_.shape_at(join_path(place.path, below(place, path)));
            }};
  }

  /// Its own, and those of the families inside it.
  std::vector<std::string> leftovers() const {
    std::vector<std::string> patterns = variables_at({}).holding(description_["leftovers"]);
    patterns.insert(patterns.end(), inner_leftovers_.begin(), inner_leftovers_.end());
    return patterns;
  }

  /// Below its block.
  std::string path_of(const Composition& form, const std::string& role, const Place& block, const Scope& scope) const {
    const Data& paths = form.entry(role).has("path") ? form.entry(role)["path"] : scope.names[role];
    const auto located = [&](const std::string& path) {
      return block.depth == 0 && contains(outer_roles_, role) ? path : below(block, path);
    };
    const auto is_stored = [&](const std::string& path) {
      return path.empty() ? assembler_.has_weights() : assembler_.stores(join_path(block.path, located(path)));
    };
    const std::string path = paths.is_null() ? role : first_stored(paths, is_stored);
    if (path.empty() && form.is_parameter(role))
      throw Error(fmt::format("the parameter `{}` needs a path", role), {.where = paths.origin()});
    return located(path.empty() ? "(" + role + ")" : path);
  }

  std::shared_ptr<Module> block(const Data& description, const Place& place, Data attributes, const Dims& handed) {
    if (place.depth > max_nesting_of_blocks) throw Error("a block contains itself", {.where = description.origin()});
    Scope scope{variables_at(place).within(std::move(attributes))};
    for (const auto& [name, dim] : handed) scope.dims["self." + name] = dim;
    auto module = std::make_shared<Module>();
    const Composition& form = block_form(description);
    compose(*module, form, place, scope);
    module->attributes = constants_for(form, *module, scope.variables);
    return module;
  }

  /// A layer whose entry changes what it holds or computes.
  std::shared_ptr<Module> composed(const Data& kind, const Declared::Child& wanted, const Composition& form,
                                   const Place& place, const Variables& variables) {
    Declared holds = assembler_.declared(place.path, wanted.kind, wanted.attributes, kind.origin());
    Scope scope{variables.within(wanted.attributes), {}, std::move(holds.children), wanted.attributes["names"]};
    holds.dims.insert(wanted.dims.begin(), wanted.dims.end());
    for (const auto& [name, dim] : holds.dims) scope.dims["self." + name] = dim;
    for (const auto& [role, child] : scope.children) {
      for (const auto& [name, dim] : child.dims) scope.dims[join_path(role, name)] = dim;
    }
    for (const std::string& role : form.roles) {
      if (holds.stacks.contains(role))
        throw Error(fmt::format("`{}` is a stack, which a family cannot change", role),
                    {.where = form.entry(role).origin()});
    }
    auto module = assembler_.build(place.path, wanted.kind, wanted.attributes, wanted.dims, kind.origin(), form.roles);
    compose(*module, form, place, scope);
    if (module->steps) module->attributes.set(step_constants_key, constants_for(form, *module, scope.variables));
    return module;
  }

  /// Gives the module the steps of `form`, and what they call.
  void compose(Module& module, const Composition& form, const Place& place, Scope& scope) {
    const Data& description = form.description;
    Variables& variables = scope.variables;
    if (module.kind.empty() || !form.steps->empty()) {
      module.steps = std::make_shared<const FamilySteps>(
          FamilySteps{chosen_names(form.inputs, description["inputs"], variables), outputs_of(form, variables),
                      form.steps, description["inputs"].origin(), description.flag(shipped_steps_key)});
    }
    scope.dims = with_defined(std::move(scope.dims), description["dims"], variables);

    std::vector<std::string> roles = form.roles;
    std::erase_if(roles, [&](const std::string& role) {
      return form.entry(role).has("when") && !variables.holds(form.entry(role)["when"]);
    });
    for (const std::string& role : roles)
      module.roles[role] = {.path = path_of(form, role, place, scope), .like = form.entry(role).text("like")};
    const auto whole_path = [&](const std::string& role) { return join_path(place.path, module.roles[role].path); };
    for (const std::string& role : roles) {
      const Data other = variables.compute(form.entry(role)["tie"]);
      if (other.is_null()) continue;
      if (!module.roles.contains(other.as_text()))
        throw Error(fmt::format("there is no module `{}` to tie to", other.as_text()),
                    {.where = other.origin(), .works = suggest(other.as_text(), roles)});
      assembler_.tie(whole_path(role), whole_path(other.as_text()));
    }
    for (const std::string& role : roles) {
      Module::Role& declared = module.roles[role];
      const Data& entry = form.entry(role);
      if (!declared.like.empty()) require_placed(module, entry["like"]);
      insert(module, declared.path,
             form.is_parameter(role)
                 ? parameter(entry, place, declared, variables)
                 : node(role, entry, {whole_path(role), place.index, place.list, place.depth + 1}, scope));
    }
    for (const std::string& role : description["caches"].as_texts()) {
      if (!module.roles.try_emplace(role, Module::Role{role}).second)
        throw Error(fmt::format("there is already a `{}`", role), {.where = description["caches"].origin()});
      insert(module, role, std::make_shared<Effect>("cache"));
    }
  }

  void require_placed(const Module& layer, const Data& role) const {
    if (layer.kind.empty())
      throw Error("only a layer's modules can be `like` another", {.where = role.origin(), .works = "a `mode`"});
    const std::vector<std::string>& placed = assembler_.registry().patterns(layer.kind).parameters();
    if (!contains(placed, role.as_text()))
      throw Error(fmt::format("the modes of layer `{}` do not place `{}`", layer.kind, role.as_text()),
                  {.where = role.origin(), .works = suggest(role.as_text(), placed)});
  }

  /// Its dims are named by the expressions that give their sizes.
  NodePtr parameter(const Data& entry, const Place& block, Module::Role& declared, Variables& variables) {
    entry.allow_only({"path", "shape", "when"});
    Shape shape;
    for (const Data& size : entry.at("shape").as_list()) {
      shape.push_back(variables.compute(size).as_count());
      declared.dims.push_back(size.is_text() ? size.as_text() : "");
    }
    return assembler_.parameter(block.path, declared.path, shape);
  }

  NodePtr node(const std::string& role, const Data& entry, const Place& place, Scope& scope) {
    if (entry.has("index"))
      return single(role, entry,
                    {place.path, scope.variables.compute(entry["index"]).as_count(0), place.list, place.depth}, scope);
    if (!entry.has("count")) return single(role, entry, place, scope);
    const Data copies = scope.variables.compute(entry["count"]);
    if (copies.as_count(0) > max_blocks) throw too_many(copies);
    if (entry.flag("spare")) spare_lists_.push_back(place.path);
    auto list = std::make_shared<ModuleList>();
    assembler_.repeat(copies.as_int(), [&](std::int64_t i) {
      const Place own{join_path(place.path, std::to_string(i)), i, place.path, place.depth};
      Scope of_item{variables_at(own).within(scope.variables.self()), scope.dims};
      const auto item = single(role, entry, own, of_item);
      item->is_block = place.depth == 1 && levels_ == 0;
      list->append(item);
    });
    return list;
  }

  /// The entry's attributes, over those of `wanted`. One that names a dim hands that on.
  static void amend(Declared::Child& wanted, const Data& entry, const std::vector<std::string>& attributes,
                    Scope& scope) {
    for (const auto& [key, value] : entry.as_table()) {
      if (key == "names" || key == "mode") wanted.attributes.set(key, overlaid(wanted.attributes[key], value));
      if (!contains(attributes, key)) continue;
      if (const auto dim = value.is_text() ? scope.dims.find(value.as_text()) : scope.dims.end();
          dim != scope.dims.end()) {
        wanted.attributes.set(key, dim->second.size);
        wanted.dims.insert_or_assign(key, dim->second);
      } else {
        wanted.attributes.set(key, scope.variables.compute(value));
        wanted.dims.erase(key);
      }
    }
  }

  /// The whole model of another family, from a config of its own.
  std::shared_ptr<Module> nested(const Data& entry, const Place& place, Variables& variables) {
    without(entry, {shipped_steps_key}).allow_only({"family", "config", "path", "when"});
    if (levels_ == max_nesting_of_blocks) throw Error("a family contains itself", {.where = entry.origin()});
    const NestedFamily family = nested_family(assembler_.registry(), entry, variables);
    if (family.description.is_null())
      throw Error(fmt::format("{} has no family, or no config", place.path), {.where = entry.origin()});
    TreeBuilder inner(family.description, family.config, assembler_, place.path, levels_ + 1);
    const auto unsupported = inner.variables_at({place.path}).holding(family.description["unsupported"]);
    if (!unsupported.empty())
      throw Error(fmt::format("the config of {} asks for {}, which is not implemented", place.path, join(unsupported)));
    auto module = inner.block(family.description["model"], {place.path}, {}, {});
    for (const std::string& pattern : inner.leftovers()) inner_leftovers_.push_back(place.path + ".**." + pattern);
    return module;
  }

  std::shared_ptr<Module> single(const std::string& role, const Data& entry, const Place& place, Scope& scope) {
    if (entry.has("family")) return nested(entry, place, scope.variables);
    for (const std::string& name : entry["from_first"].as_texts()) {
      const std::string in_first =
          join_path(place.list, "0") + place.path.substr(join_path(place.list, std::to_string(place.index)).size());
      assembler_.share(join_path(place.path, name), join_path(in_first, name));
    }
    // Without a kind, the entry changes the layer's own child.
    const auto usual = scope.children.find(role);
    Declared::Child wanted = entry.has("kind") || usual == scope.children.end()
                                 ? Declared::Child{entry.at("kind").as_text(), {}, {}}
                                 : usual->second;
    wanted.attributes = wanted.attributes.as_table();
    const Data& kind = entry.has("kind") ? entry["kind"] : entry;

    const Data& inner = description_["blocks"][entry.text("kind")];
    const std::vector<std::string> attributes =
        inner.is_null() ? assembler_.registry().get<Layer>(wanted.kind, kind.origin()).attributes()
                        : inner["attributes"].as_texts();
    std::vector<std::string> keys = placing_keys();
    keys.insert(keys.end(), attributes.begin(), attributes.end());
    if (inner.is_null()) {
      keys.insert(keys.end(), {"names", "mode"});
      keys.insert(keys.end(), composition_keys().begin(), composition_keys().end());
    }
    if (entry.has(shipped_steps_key)) keys.emplace_back(shipped_steps_key);
    entry.allow_only(keys);
    amend(wanted, entry, attributes, scope);
    if (!inner.is_null()) {
      if (++blocks_ > max_blocks) throw too_many(entry);
      return block(inner, place, std::move(wanted.attributes), wanted.dims);
    }
    if (const Composition* form = layer_form(entry, attributes))
      return composed(kind, wanted, *form, place, scope.variables);
    return assembler_.build(place.path, wanted.kind, std::move(wanted.attributes), std::move(wanted.dims),
                            kind.origin());
  }

  static Error too_many(const Data& at) {
    return Error(fmt::format("the model has more than {} blocks", with_commas(max_blocks)), {.where = at.origin()});
  }

  const Data& description_;
  const Data& config_;
  Assembler& assembler_;
  std::map<const Data*, Composition> forms_;
  std::vector<std::string> outer_roles_;
  Prefix prefix_;
  int levels_;
  std::int64_t blocks_ = 0;
  std::vector<std::string> spare_lists_;
  std::vector<std::string> inner_leftovers_;
};

}  // namespace

Model build_tree(const Data& description, const Data& config, Assembler& assembler) {
  return TreeBuilder(description, config, assembler).build();
}

}  // namespace shardwright
