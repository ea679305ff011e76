#include "model/family_tree.hpp"

#include <fmt/format.h>

#include <map>
#include <set>
#include <shardwright/error.hpp>
#include <shardwright/limits.hpp>
#include <shardwright/tables.hpp>
#include <shardwright/text.hpp>

#include "model/prefix.hpp"
#include "model/steps.hpp"
#include "model/tree.hpp"
#include "model/variables.hpp"

namespace shardwright {
namespace {

constexpr int max_nesting_of_blocks = 8;

/// The description of a block, parsed once for all the modules that follow it.
class ParsedBlock {
 public:
  explicit ParsedBlock(const Data& block) : description(block) {
    without(block, {shipped_steps_key}).allow_only({"inputs", "outputs", "steps", "modules", "parameters"});
    for (const Data& text : block.at("steps").as_list()) steps->push_back(parse_step(text));
    for (const Data& text : block.at("inputs").as_list()) inputs.push_back(parse_expression(text));
    for (const Data& text : block.at("outputs").as_list()) outputs.push_back(parse_expression(text));

    for (const Step& step : *steps) note_uses(step.expression);
    for (const char* table : {"modules", "parameters"}) {
      for (const auto& entry : block[table].as_table()) add_role(entry.first);
    }
    for (const Expression& input : inputs)
      constants.erase(chosen_branch(input, [](const Expression& /*condition*/) { return true; }).text);
    for (const Step& step : *steps) {
      for (const std::string& name : step.results) constants.erase(name);
    }
  }

  bool is_parameter(const std::string& role) const { return description["parameters"].has(role); }
  const Data& entry(const std::string& role) const {
    return description[is_parameter(role) ? "parameters" : "modules"][role];
  }

  const Data& description;
  std::shared_ptr<std::vector<Step>> steps = std::make_shared<std::vector<Step>>();
  /// Each is a name, or a choice among names.
  std::vector<Expression> inputs;
  std::vector<Expression> outputs;
  /// In running order, which is what pipeline stages follow.
  std::vector<std::string> roles;
  /// The names that the steps use and do not set.
  std::set<std::string> constants;

 private:
  void note_uses(const Expression& expression) {
    for (const Expression& operand : expression.operands) note_uses(operand);
    const std::string& name = expression.text;
    if (expression.kind == Expression::Kind::call && description["modules"].has(name)) add_role(name);
    if (expression.kind != Expression::Kind::name) return;
    if (is_parameter(name)) return add_role(name);
    constants.insert(name);
  }

  void add_role(const std::string& role) {
    if (is_parameter(role) && description["modules"].has(role))
      throw Error(fmt::format("`{}` is both a module and a parameter", role), {.where = entry(role).origin()});
    if (!contains(roles, role)) roles.push_back(role);
  }
};

/// The paths that the first module to run may have.
std::vector<std::string> first_paths(const ParsedBlock& model) {
  for (const std::string& role : model.roles) {
    if (model.is_parameter(role)) continue;
    const Data& path = model.entry(role)["path"];
    std::vector<std::string> paths =
        path.is_list() ? path.as_texts() : std::vector{model.entry(role).text("path", role)};
    std::erase_if(paths, [](const std::string& one) { return one.empty() || stem_of(one) != one; });
    if (!paths.empty()) return paths;
  }
  return {};
}

std::vector<std::string> chosen_names(const std::vector<Expression>& choices, const Data& texts, Variables& variables) {
  std::vector<std::string> names;
  for (std::size_t i = 0; i < choices.size(); ++i) {
    const Expression& chosen = chosen_branch(
        choices[i], [&](const Expression& condition) { return variables.compute(condition, texts.as_list()[i]); });
    if (chosen.kind == Expression::Kind::name) names.push_back(chosen.text);
  }
  return names;
}

ModelInput input_from(const std::string& name, const Data& entry, Variables& variables) {
  const Data values = variables.compute(entry);
  ModelInput input{.name = name, .dtype = values.flag("float") ? DType::f32 : DType::i64};
  if (entry.has("shape")) input.shape.clear();
  for (const Data& size : entry["shape"].as_list()) {
    input.shape.push_back(size == Data("batch") ? ModelInput::batch
                          : size == Data("seq") ? ModelInput::sequence
                                                : variables.compute(size).as_count());
  }
  if (values.has("vocab") && input.dtype == DType::f32)
    throw Error("an input of floats has no `vocab`", {.where = entry["vocab"].origin()});
  if (values.has("vocab")) input.vocab = values["vocab"].as_count(0);
  if (values.has("max_length")) input.max_length = values["max_length"].as_int();
  if (values.has("default"))
    input.fill =
        input.dtype == DType::f32 ? values["default"].as_real() : static_cast<double>(values["default"].as_int());
  return input;
}

class TreeBuilder {
 public:
  TreeBuilder(const Data& description, const Data& config, Assembler& assembler)
      : description_(description),
        config_(config),
        assembler_(assembler),
        prefix_(description.text("prefix"), first_paths(parsed(description.at("model"))), assembler) {}

  Model build() {
    Variables variables = variables_at({});
    Model model{.root = block(description_["model"], {})};
    model.unsupported = variables.holding(description_["unsupported"]);
    model.leftovers = variables.holding(description_["leftovers"]);
    model.leftovers_if_zero = variables.holding(description_["leftovers_if_zero"]);
    model.spare_lists = spare_lists_;
    for (const auto& entry : description_["inputs"].as_table())
      entry.second.allow_only({"shape", "float", "vocab", "max_length", "default"});
    for (const std::string& name : model.root->steps->inputs)
      model.inputs.push_back(input_from(name, description_["inputs"][name], variables));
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

  const ParsedBlock& parsed(const Data& block) { return parsed_.try_emplace(&block, block).first->second; }

  std::string below(const Place& block, const std::string& path) const {
    return block.depth == 0 ? prefix_.locate(path) : path;
  }

  bool stores(const Place& block, const std::string& path) const {
    return assembler_.stores(join_path(block.path, below(block, path)));
  }

  Variables variables_at(const Place& place) const {
    return {description_, config_, place.index, [this, place](const std::string& path) { return stores(place, path); }};
  }

  /// Below its block.
  std::string path_of(const ParsedBlock& form, const std::string& role, const Place& block) const {
    const Data& paths = form.entry(role)["path"];
    const auto is_stored = [&](const std::string& path) {
      return path.empty() ? assembler_.has_weights() : stores(block, path);
    };
    const std::string path = paths.is_null() ? role : first_stored(paths, is_stored);
    if (path.empty() && form.is_parameter(role))
      throw Error(fmt::format("the parameter `{}` needs a path", role), {.where = paths.origin()});
    return below(block, path.empty() ? "(" + role + ")" : path);
  }

  std::shared_ptr<Module> block(const Data& description, const Place& place) {
    if (place.depth > max_nesting_of_blocks) throw Error("a block contains itself", {.where = description.origin()});
    const ParsedBlock& form = parsed(description);
    Variables variables = variables_at(place);
    auto module = std::make_shared<Module>();
    module->steps = std::make_shared<const FamilySteps>(
        FamilySteps{chosen_names(form.inputs, description["inputs"], variables),
                    chosen_names(form.outputs, description["outputs"], variables), form.steps,
                    description["inputs"].origin(), description.flag(shipped_steps_key)});
    for (const std::string& name : form.constants)
      module->attributes.set(name, variables.lookup(name, false, description["steps"]));

    std::vector<std::string> roles = form.roles;
    std::erase_if(roles, [&](const std::string& role) {
      return form.entry(role).has("when") && variables.compute(form.entry(role)["when"]) != Data(true);
    });
    for (const std::string& role : roles) module->roles[role] = {path_of(form, role, place)};
    const auto whole_path = [&](const std::string& role) { return join_path(place.path, module->roles[role].path); };
    for (const std::string& role : roles) {
      const Data other = variables.compute(form.entry(role)["tie"]);
      if (other.is_null()) continue;
      if (!module->roles.contains(other.as_text()))
        throw Error(fmt::format("there is no module `{}` to tie to", other.as_text()),
                    {.where = other.origin(), .works = suggest(other.as_text(), roles)});
      assembler_.tie(whole_path(role), whole_path(other.as_text()));
    }
    for (const std::string& role : roles) {
      Module::Role& declared = module->roles[role];
      const Data& entry = form.entry(role);
      insert(*module, declared.path,
             form.is_parameter(role)
                 ? parameter(entry, place, declared, variables)
                 : node(entry, {whole_path(role), place.index, place.list, place.depth + 1}, variables));
    }
    return module;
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
  std::map<const Data*, ParsedBlock> parsed_;
  Prefix prefix_;
  std::int64_t blocks_ = 0;
  std::vector<std::string> spare_lists_;
};

}  // namespace

Model build_tree(const Data& description, const Data& config, Assembler& assembler) {
  return TreeBuilder(description, config, assembler).build();
}

std::vector<std::string> roles_in(const Data& block) { return ParsedBlock(block).roles; }

}  // namespace shardwright
