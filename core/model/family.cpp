#include "model/family.hpp"

#include <fmt/format.h>

#include <set>
#include <shardwright/error.hpp>

#include "base/parse.hpp"
#include "base/text.hpp"
#include "model/expression.hpp"
#include "model/tree.hpp"

namespace shardwright {
namespace {

constexpr int max_nesting_of_blocks = 8;
constexpr std::int64_t max_modules = 200'000;

/// Tables merge key by key. A module that changes its kind is replaced whole.
Data overlaid(Data base, const Data& changes) {
  const bool new_kind =
      changes.is_table() && base.is_table() && changes["kind"].is_text() && changes["kind"] != base["kind"];
  if (!base.is_table() || !changes.is_table() || new_kind) return changes;
  for (const auto& [key, value] : changes.as_table()) base.set(key, overlaid(base[key], value));
  return base;
}

/// The names that expressions may use: the family's [config] table, then the keys of config.json.
class Variables {
 public:
  Variables(const Data& definitions, const Data& config) : definitions_(definitions), config_(config) {}

  /// Text is an expression, also inside tables; `index` is the number of the block.
  Data compute(const Data& source, std::int64_t index) {
    if (source.is_table()) {
      Data table = Data::Table{};
      for (const auto& [key, value] : source.as_table()) table.set(key, compute(value, index));
      return table;
    }
    if (!source.is_text()) return source;
    Data value = evaluate(parse_expression(source), [&](const std::string& name, bool optional) {
      return name == "index" ? Data(index) : lookup(name, optional, source);
    });
    if (value.origin().empty()) value.set_origin(source.origin());
    return value;
  }

  Data lookup(const std::string& name, bool optional, const Data& asked_by) {
    const std::vector<std::string> keys = split(name, '.');
    // Within its own definition, a name means the config's key.
    const bool is_defined = definitions_.has(keys.front()) && !computing_.contains(keys.front());
    const Data* value = is_defined ? &defined(keys.front()) : &config_[keys.front()];
    for (std::size_t i = 1; i < keys.size(); ++i) value = &(*value)[keys[i]];
    if (!value->is_null() || optional || is_defined) return *value;
    throw Error(fmt::format("{} has no `{}`", config_.origin().empty() ? "config.json" : config_.origin(), name),
                {.where = asked_by.origin(), .cause = "the family needs that key"});
  }

 private:
  const Data& defined(const std::string& name) {
    if (!values_.contains(name)) {
      computing_.insert(name);
      Data value = compute(definitions_[name], 0);
      computing_.erase(name);
      values_[name] = std::move(value);
    }
    return values_.at(name);
  }

  const Data& definitions_;
  const Data& config_;
  std::map<std::string, Data> values_;
  std::set<std::string> computing_;
};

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

class TreeBuilder {
 public:
  TreeBuilder(const Data& description, const Data& config, Assembler& assembler)
      : description_(description), variables_(description["config"], config), assembler_(assembler) {
    // A model saved without its head has no prefix on its names.
    const std::string prefix = description.text("prefix");
    if (!prefix.empty() && assembler.has_weights() && !assembler.stores_below(prefix)) absent_prefix_ = prefix + ".";
  }

  std::shared_ptr<Module> block(const Data& description, const std::string& path, std::int64_t index, int depth) {
    description.allow_only({"inputs", "outputs", "steps", "modules"});
    if (depth > max_nesting_of_blocks) throw Error("a block contains itself", {.where = description.origin()});
    auto module = std::make_shared<Module>();
    Mentions mentions;
    std::vector<std::string> values = description.at("inputs").as_texts();
    for (const Data& text : description.at("steps").as_list()) {
      const Step step = parse_step(text);
      mentions.add(step.expression);
      values.insert(values.end(), step.results.begin(), step.results.end());
    }
    Data constants = Data::Table{};
    for (const std::string& name : mentions.names) {
      if (!contains(values, name))
        constants.set(name, name == "index" ? Data(index) : variables_.lookup(name, false, description["steps"]));
    }
    module->attributes = {{"inputs", description["inputs"]},
                          {"outputs", description.at("outputs")},
                          {"steps", description["steps"]},
                          {"constants", constants}};

    // Running order is what pipeline stages follow. Modules that no step calls come last.
    const Data& modules = description["modules"];
    std::vector<std::string> roles = mentions.calls;
    std::erase_if(roles, [&](const std::string& role) { return !modules.has(role); });
    for (const auto& [role, entry] : modules.as_table()) {
      if (!contains(roles, role)) roles.push_back(role);
      module->roles[role] = {relative_path(path, entry.text("path", role))};
    }
    for (const std::string& role : roles) {
      const Data other = variables_.compute(modules[role]["tie"], index);
      if (other.is_null()) continue;
      if (!module->roles.contains(other.as_text()))
        throw Error(fmt::format("there is no module `{}` to tie to", other.as_text()),
                    {.where = other.origin(), .works = suggest(other.as_text(), roles)});
      assembler_.tie(join_path(path, module->roles[role].path), join_path(path, module->roles[other.as_text()].path));
    }
    for (const std::string& role : roles) {
      const std::string& below = module->roles[role].path;
      insert(*module, below, node(modules[role], join_path(path, below), index, depth));
    }
    return module;
  }

  /// The reasons, from the [unsupported] table, why this config's forward pass cannot be run.
  Data unsupported() {
    Data::List reasons;
    for (const auto& [reason, condition] : description_["unsupported"].as_table()) {
      if (variables_.compute(condition, 0) == Data(true)) reasons.emplace_back(reason);
    }
    return reasons;
  }

  /// For each input of the model, the limits on its ids and on its length.
  Data limits() {
    for (const auto& entry : description_["inputs"].as_table()) entry.second.allow_only({"vocab", "max_length"});
    return variables_.compute(description_["inputs"], 0);
  }

 private:
  std::string relative_path(const std::string& parent, const std::string& path) const {
    return parent.empty() && path.starts_with(absent_prefix_) ? path.substr(absent_prefix_.size()) : path;
  }

  NodePtr node(const Data& entry, const std::string& path, std::int64_t index, int depth) {
    if (!entry.has("count")) return single(entry, path, index, depth);
    const Data copies = variables_.compute(entry["count"], index);
    if (copies.as_count(0) > max_modules) throw too_many(copies);
    auto list = std::make_shared<ModuleList>();
    for (std::int64_t i = 0; i < copies.as_int() && !assembler_.is_hopeless(); ++i) {
      const auto item = single(entry, join_path(path, std::to_string(i)), i, depth);
      item->is_block = depth == 0;
      list->append(item);
    }
    return list;
  }

  std::shared_ptr<Module> single(const Data& entry, const std::string& path, std::int64_t index, int depth) {
    if (++modules_ > max_modules) throw too_many(entry);
    const Data& kind = entry.at("kind");
    std::vector<std::string> keys{"kind", "path", "count", "tie"};
    if (const Data& inner = description_["blocks"][kind.as_text()]; !inner.is_null()) {
      entry.allow_only(keys);
      return block(inner, path, index, depth + 1);
    }
    Data attributes = Data::Table{};
    for (const auto& [key, value] : entry.as_table()) {
      if (!contains(keys, key)) attributes.set(key, key == "names" ? value : variables_.compute(value, index));
    }
    for (std::string& key : assembler_.registry().get<Layer>(kind.as_text(), kind.origin()).attributes())
      keys.push_back(std::move(key));
    keys.emplace_back("names");
    entry.allow_only(keys);
    return assembler_.build(path, kind.as_text(), std::move(attributes), {}, kind.origin());
  }

  static Error too_many(const Data& at) {
    return Error(fmt::format("the model has more than {} modules", with_commas(max_modules)), {.where = at.origin()});
  }

  const Data& description_;
  Variables variables_;
  Assembler& assembler_;
  std::string absent_prefix_;
  std::int64_t modules_ = 0;
};

}  // namespace

Family::Family(const std::filesystem::path& file) : name_(file.stem()), description_(read_toml_file(file)) {
  description_.allow_only({"extends", "model_types", "prefix", "config", "unsupported", "inputs", "model", "blocks"});
  if (!description_.has("extends")) description_.at("model").as_table();
}

std::vector<std::string> Family::model_types() const {
  return description_.has("model_types") ? description_["model_types"].as_texts() : std::vector{name_};
}

Data Family::resolved(const Registry& registry, int depth) const {
  const Data& parent = description_["extends"];
  if (parent.is_null()) return description_;
  if (depth > max_nesting_of_blocks)
    throw Error(fmt::format("the family `{}` extends itself", name_), {.where = parent.origin()});
  return overlaid(registry.get<Family>(parent.as_text(), parent.origin()).resolved(registry, depth + 1), description_);
}

std::shared_ptr<Module> Family::build(const Data& config, Assembler& assembler) const {
  const Data description = resolved(assembler.registry(), 0);
  TreeBuilder builder(description, config, assembler);
  std::shared_ptr<Module> root = builder.block(description.at("model"), "", 0, 0);
  root->attributes.set("unsupported", builder.unsupported());
  root->attributes.set("limits", builder.limits());
  return root;
}

std::string family_for(const Registry& registry, const std::string& model_type) {
  std::vector<std::string> names = registry.names<Family>();
  std::erase_if(
      names, [&](const std::string& name) { return !contains(registry.get<Family>(name).model_types(), model_type); });
  if (names.size() > 1) {
    throw Error(fmt::format("the families {} all claim the model type `{}`", join(names), model_type),
                {.works = "choose one with --family"});
  }
  return names.empty() ? "" : names.front();
}

}  // namespace shardwright
