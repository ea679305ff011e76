#include "model/composition.hpp"

#include <fmt/format.h>

#include <set>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "model/steps.hpp"

namespace shardwright {

const std::vector<std::string>& composition_keys() {
  static const std::vector<std::string> keys{"inputs", "outputs", "steps", "modules", "parameters", "dims", "caches"};
  return keys;
}

Composition::Composition(Data entries) : description(std::move(entries)) {
  if (!description.has("inputs")) description.set("inputs", std::vector<std::string>{"x"});
  if (!description.has("outputs")) description.set("outputs", std::vector<std::string>{"y"});
  for (const Data& text : description["steps"].as_list()) steps->push_back(parse_step(text));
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
