#include "model/composition.hpp"

#include <fmt/format.h>

#include <set>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "model/steps.hpp"
#include "model/tree.hpp"

namespace shardwright {
namespace {

/// Puts `arguments` where that word stands among a call's.
void fill_in(Expression& expression, const std::vector<Expression>& arguments) {
  std::vector<Expression> operands;
  for (Expression& operand : expression.operands) {
    if (expression.kind == Expression::Kind::call && operand.kind == Expression::Kind::name &&
        operand.text == "arguments") {
      operands.insert(operands.end(), arguments.begin(), arguments.end());
    } else {
      fill_in(operand, arguments);
      operands.push_back(std::move(operand));
    }
  }
  expression.operands = std::move(operands);
}

void replace_calls(Expression& expression, const Data& replacements) {
  for (Expression& operand : expression.operands) replace_calls(operand, replacements);
  if (expression.kind != Expression::Kind::call || !replacements.has(expression.text)) return;
  Expression replacement = parse_expression(replacements[expression.text]);
  fill_in(replacement, expression.operands);
  expression = std::move(replacement);
}

}  // namespace

const std::vector<std::string>& composition_keys() {
  static const std::vector<std::string> keys{"inputs", "outputs", "steps",  "modules", "parameters",
                                             "dims",   "caches",  "before", "after",   "instead"};
  return keys;
}

Composition::Composition(Data entries) : description(std::move(entries)) {
  if (!description.has("inputs")) description.set("inputs", std::vector<std::string>{"x"});
  if (!description.has("outputs")) description.set("outputs", std::vector<std::string>{"y"});
  add_steps(description["before"], {});
  add_steps(description["steps"], description["instead"]);
  add_steps(description["after"], {});
  for (const char* key : {"before", "after", "instead"}) {
    if (description.has(key) && description["steps"].as_list().empty())
      throw Error(fmt::format("`{}` amends `steps`, and there are none", key), {.where = description[key].origin()});
  }
  for (const Data& text : description["inputs"].as_list()) inputs.push_back(parse_expression(text));
  for (const Data& text : description["outputs"].as_list()) outputs.push_back(parse_expression(text));

  for (const Step& step : *steps) note_uses(step.expression, true);
  for (const char* table : {"modules", "parameters"}) {
    for (const auto& entry : description[table].as_table()) add_role(entry.first);
  }
  std::set<std::string> set;
  for (const Expression& input : inputs)
    set.insert(chosen_branch(input, [](const Expression& /*condition*/) { return true; }).text);
  for (const Step& step : *steps) set.insert(step.results.begin(), step.results.end());
  std::erase_if(constants, [&](const auto& constant) {
    return is_model_wide(constant.first) || set.contains(std::string(without_shape(constant.first)));
  });
}

std::vector<std::string> Composition::first_paths(const std::vector<std::string>& skipped) const {
  for (const std::string& role : roles) {
    if (is_parameter(role) || contains(skipped, role)) continue;
    const Data& path = entry(role)["path"];
    std::vector<std::string> paths = path.is_list() ? path.as_texts() : std::vector{entry(role).text("path", role)};
    std::erase_if(paths, [](const std::string& one) { return one.empty() || stem_of(one) != one; });
    if (!paths.empty()) return paths;
  }
  return {};
}

void Composition::add_steps(const Data& texts, const Data& replacements) {
  for (const Data& text : texts.as_list())
    replace_calls(steps->emplace_back(parse_step(text)).expression, replacements);
}

void Composition::note_uses(const Expression& expression, bool is_needed) {
  const std::string& name = expression.text;
  const bool chooses = expression.kind == Expression::Kind::operation && (name == "?:" || name == "??");
  for (const Expression& operand : expression.operands) note_uses(operand, is_needed && !chooses);
  if (expression.kind == Expression::Kind::call && description["modules"].has(name)) add_role(name);
  if (expression.kind != Expression::Kind::name) return;
  if (is_parameter(name)) return add_role(name);
  constants[name] |= is_needed;
}

void Composition::add_role(const std::string& role) {
  if (is_parameter(role) && description["modules"].has(role))
    throw Error(fmt::format("`{}` is both a module and a parameter", role), {.where = entry(role).origin()});
  if (!contains(roles, role)) roles.push_back(role);
}

}  // namespace shardwright
