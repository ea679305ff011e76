#include "model/family.hpp"

#include <fmt/format.h>

#include <set>
#include <shardwright/error.hpp>

#include "base/parse.hpp"
#include "base/tables.hpp"
#include "base/text.hpp"
#include "model/conventions.hpp"
#include "model/prefix.hpp"
#include "model/reading.hpp"
#include "model/tree.hpp"
#include "model/unread_keys.hpp"
#include "model/variables.hpp"

namespace shardwright {
namespace {

constexpr int max_nesting_of_blocks = 8;

/// The modules and the other names that a block's steps mention, in the order of evaluation.
struct Mentions {
  std::vector<std::string> calls;
  std::set<std::string> names;

  void add(const Expression& expression) {
    for (const Expression& operand : expression.operands) add(operand);
    if (expression.kind == Expression::Kind::call && !contains(calls, expression.text))
      calls.push_back(expression.text);
    if (expression.kind == Expression::Kind::name) names.insert(expression.text);
  }
};

Mentions mentions_in(const Data& block) {
  Mentions mentions;
  for (const Data& text : block.at("steps").as_list()) mentions.add(parse_step(text).expression);
  return mentions;
}

/// The paths that the first module to run may have.
std::vector<std::string> first_paths(const Data& model) {
  for (const std::string& role : mentions_in(model).calls) {
    if (!model["modules"].has(role)) continue;
    const Data& path = model["modules"][role]["path"];
    return path.is_list() ? path.as_texts() : std::vector{model["modules"][role].text("path", role)};
  }
  return {};
}

/// A block's inputs or outputs. Each is a name, or a choice among names.
Data chosen_names(const Data& entries, Variables& variables) {
  Data names = Data::List{};
  for (const Data& entry : entries.as_list()) {
    const Expression choice = parse_expression(entry);
    const Expression& chosen =
        chosen_branch(choice, [&](const Expression& condition) { return variables.compute(condition, entry); });
    if (chosen.kind == Expression::Kind::name) names.push(chosen.text);
  }
  names.set_origin(entries.origin());
  return names;
}

class TreeBuilder {
 public:
  TreeBuilder(const Data& description, const Data& config, Assembler& assembler)
      : description_(description),
        config_(config),
        assembler_(assembler),
        prefix_(description.text("prefix"), first_paths(description.at("model")), assembler) {}

  std::shared_ptr<Module> root() {
    Variables variables = variables_at({});
    std::shared_ptr<Module> module = block(description_["model"], {});
    for (const char* table : {"unsupported", "leftovers", "leftovers_if_zero"})
      module->attributes.set(table, variables.holding(description_[table]));
    module->attributes.set("spare_blocks", spare_lists_);
    for (const auto& entry : description_["inputs"].as_table())
      entry.second.allow_only({"vocab", "max_length", "default"});
    module->attributes.set("limits", variables.compute(description_["inputs"]));
    return module;
  }

 private:
  struct Place {
    std::string path{};
    /// The number of the nearest block of a list, and the path of that list.
    std::int64_t index = 0;
    std::string list{};
    int depth = 0;
  };

  std::string below(const Place& block, const std::string& path) const {
    return block.depth == 0 ? prefix_.locate(path) : path;
  }

  Variables variables_at(const Place& place) const {
    return {description_, config_, place.index, [this, place](const std::string& path) {
              return assembler_.stores(join_path(place.path, below(place, path)));
            }};
  }

  std::shared_ptr<Module> block(const Data& description, const Place& place) {
    description.allow_only({"inputs", "outputs", "steps", "modules"});
    if (place.depth > max_nesting_of_blocks) throw Error("a block contains itself", {.where = description.origin()});
    Variables variables = variables_at(place);
    const Mentions mentions = mentions_in(description);
    auto module = std::make_shared<Module>();
    module->attributes = {{"inputs", chosen_names(description.at("inputs"), variables)},
                          {"outputs", chosen_names(description.at("outputs"), variables)},
                          {"steps", description["steps"]},
                          {"constants", constants_of(description, mentions, variables)}};

    // Running order is what pipeline stages follow. Modules that no step calls come last.
    const Data& modules = description["modules"];
    std::vector<std::string> roles = roles_in(description);
    std::erase_if(roles, [&](const std::string& role) {
      return modules[role].has("when") && variables.compute(modules[role]["when"]) != Data(true);
    });
    for (const std::string& role : roles) {
      const auto is_stored = [&](const std::string& path) {
        return assembler_.stores(join_path(place.path, below(place, path)));
      };
      module->roles[role] = {
          below(place, modules[role].has("path") ? first_stored(modules[role]["path"], is_stored) : role)};
    }
    const auto path_of = [&](const std::string& role) { return join_path(place.path, module->roles[role].path); };
    for (const std::string& role : roles) {
      const Data other = variables.compute(modules[role]["tie"]);
      if (other.is_null()) continue;
      if (!module->roles.contains(other.as_text()))
        throw Error(fmt::format("there is no module `{}` to tie to", other.as_text()),
                    {.where = other.origin(), .works = suggest(other.as_text(), roles)});
      assembler_.tie(path_of(role), path_of(other.as_text()));
    }
    for (const std::string& role : roles) {
      insert(*module, module->roles[role].path,
             node(modules[role], {path_of(role), place.index, place.list, place.depth + 1}, variables));
    }
    return module;
  }

  /// The values of the names that the steps use and do not set.
  static Data constants_of(const Data& block, const Mentions& mentions, Variables& variables) {
    Mentions inputs;
    for (const Data& input : block["inputs"].as_list())
      inputs.add(chosen_branch(parse_expression(input), [](const Expression& /*condition*/) { return true; }));
    std::set<std::string> values = inputs.names;
    for (const Data& text : block["steps"].as_list()) {
      for (std::string& name : parse_step(text).results) values.insert(std::move(name));
    }
    Data constants = Data::Table{};
    for (const std::string& name : mentions.names) {
      if (!values.contains(name)) constants.set(name, variables.lookup(name, false, block["steps"]));
    }
    return constants;
  }

  NodePtr node(const Data& entry, const Place& place, Variables& variables) {
    if (!entry.has("count")) return single(entry, place, variables);
    const Data copies = variables.compute(entry["count"]);
    if (copies.as_count(0) > max_blocks) throw too_many(copies);
    if (entry.flag("spare")) spare_lists_.push_back(place.path);
    auto list = std::make_shared<ModuleList>();
    assembler_.repeat(copies.as_int(), [&](std::int64_t i) {
      const Place own{join_path(place.path, std::to_string(i)), i, place.path, place.depth};
      Variables of_item = variables_at(own);
      const auto item = single(entry, own, of_item);
      item->is_block = place.depth == 1;
      list->append(item);
    });
    return list;
  }

  std::shared_ptr<Module> single(const Data& entry, const Place& place, Variables& variables) {
    const Data& kind = entry.at("kind");
    std::vector<std::string> keys{"kind", "path", "count", "spare", "tie", "when", "from_first"};
    for (const std::string& name : entry["from_first"].as_texts()) {
      const std::string in_first =
          join_path(place.list, "0") + place.path.substr(join_path(place.list, std::to_string(place.index)).size());
      assembler_.share(join_path(place.path, name), join_path(in_first, name));
    }
    if (const Data& inner = description_["blocks"][kind.as_text()]; !inner.is_null()) {
      entry.allow_only(keys);
      if (++blocks_ > max_blocks) throw too_many(entry);
      return block(inner, place);
    }
    Data attributes = Data::Table{};
    for (const auto& [key, value] : entry.as_table()) {
      if (!contains(keys, key)) attributes.set(key, key == "names" || key == "mode" ? value : variables.compute(value));
    }
    for (std::string& key : assembler_.registry().get<Layer>(kind.as_text(), kind.origin()).attributes())
      keys.push_back(std::move(key));
    keys.insert(keys.end(), {"names", "mode"});
    entry.allow_only(keys);
    return assembler_.build(place.path, kind.as_text(), std::move(attributes), {}, kind.origin());
  }

  static Error too_many(const Data& at) {
    return Error(fmt::format("the model has more than {} blocks", with_commas(max_blocks)), {.where = at.origin()});
  }

  const Data& description_;
  const Data& config_;
  Assembler& assembler_;
  Prefix prefix_;
  std::int64_t blocks_ = 0;
  std::vector<std::string> spare_lists_;
};

}  // namespace

Family::Family(const std::filesystem::path& file) : name_(file.stem()), description_(read_toml_file(file)) {
  description_.allow_only({"extends", "model_types", "prefix", "config", "defaults", "nested_defaults", "unsupported",
                           "keep_precision", "leftovers", "leftovers_if_zero", "harmless", "inputs", "model",
                           "blocks"});
  if (!description_.has("extends")) description_.at("model").as_table();
}

std::vector<std::string> Family::model_types() const {
  return description_.has("model_types") ? description_["model_types"].as_texts() : std::vector{name_};
}

Data Family::resolved(const Registry& registry, int depth) const {
  const Data& parent = description_["extends"];
  if (parent.is_null()) return overlaid(Conventions::all_in(registry), description_);
  if (depth > max_nesting_of_blocks)
    throw Error(fmt::format("the family `{}` extends itself", name_), {.where = parent.origin()});
  return overlaid(registry.get<Family>(parent.as_text(), parent.origin()).resolved(registry, depth + 1), description_,
                  "kind");
}

std::shared_ptr<Module> Family::build(const Data& config, Assembler& assembler) const {
  const Data description = resolved(assembler.registry());
  std::shared_ptr<Module> root = TreeBuilder(description, config, assembler).root();
  // A file that only lends another family's description to a new model type has said no more than --family does.
  const bool is_alias = without(description_, {"extends", "model_types"}).as_table().empty();
  const Data& type = config["model_type"];
  if (is_alias || !type.is_text() || !contains(model_types(), type.as_text())) {
    root->attributes.set("borrowed_for", type.json());
    root->attributes.set("unread_keys", unread_keys(description, config));
  }
  return root;
}

std::shared_ptr<Module> Family::sketch(const Registry& registry, const Data& config) const {
  Data filled = config;
  for (;;) {
    try {
      Assembler assembler(registry, {}, DType::f32);
      return build(filled, assembler);
    } catch (const MissingKey& missing) {
      if (filled.has(missing.key)) throw;
      filled.set(missing.key, 2);
    }
  }
}

std::vector<std::string> roles_in(const Data& block) {
  const Data& modules = block["modules"];
  std::vector<std::string> roles = mentions_in(block).calls;
  std::erase_if(roles, [&](const std::string& role) { return !modules.has(role); });
  for (const auto& entry : modules.as_table()) {
    if (!contains(roles, entry.first)) roles.push_back(entry.first);
  }
  return roles;
}

std::shared_ptr<Module> outline(const Registry& registry, const std::string& family, const Data& config,
                                const StoredParameters& stored) {
  if (family.empty()) return nullptr;
  StoredParameters copies;
  for (const auto& [name, parameter] : stored) {
    auto copy = std::make_shared<Parameter>(*parameter);
    copy->name = name;
    copies.emplace_hint(copies.end(), name, std::move(copy));
  }
  Assembler assembler(registry, std::move(copies), DType::f32);
  try {
    return registry.get<Family>(family).build(language_config(registry, config), assembler);
  } catch (const Error&) {
    // Whatever needs the whole tree says what is wrong.
    return nullptr;
  }
}

std::vector<std::string> families_for(const Registry& registry, const std::string& model_type) {
  std::vector<std::string> names = registry.names<Family>();
  std::erase_if(
      names, [&](const std::string& name) { return !contains(registry.get<Family>(name).model_types(), model_type); });
  return names;
}

}  // namespace shardwright
