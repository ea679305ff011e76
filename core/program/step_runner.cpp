#include "program/step_runner.hpp"

#include <fmt/format.h>

#include <optional>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "model/steps.hpp"

namespace shardwright {
namespace {

class StepRunner {
 public:
  StepRunner(const Module& module, StepScope& scope, std::map<std::string, Value>& model_wide)
      : module_(module), scope_(scope), model_wide_(model_wide) {}

  std::vector<Value> run() {
    const FamilySteps& block = *module_.steps;
    bind(block.inputs, scope_.inputs(), block.where);
    for (const Step& step : *block.steps) {
      // `y = c ? f(x)` is no step at all unless c holds.
      if (!is_null(step.expression)) bind(step.results, values_of(step.expression), step.where);
    }
    std::vector<Value> outputs;
    for (const std::string& name : block.outputs)
      outputs.push_back(values_of({.kind = Expression::Kind::name, .text = name}).front());
    return outputs;
  }

 private:
  /// An op's further results may be left unnamed.
  void bind(const std::vector<std::string>& names, const std::vector<Value>& values, const std::string& where) {
    if (names.size() > values.size())
      throw Error(fmt::format("{} for {}", plural(std::ssize(values), "value"), plural(std::ssize(names), "name")),
                  {.where = where});
    for (std::size_t i = 0; i < names.size(); ++i)
      (is_model_wide(names[i]) ? model_wide_ : named_)[names[i]] = values[i];
  }

  std::optional<Value> named(std::string_view name) const {
    const auto& values = is_model_wide(name) ? model_wide_ : named_;
    const auto found = values.find(std::string(name));
    return found == values.end() ? std::nullopt : std::optional(found->second);
  }

  bool is_tensor(const std::string& name) const {
    return named(name) || std::dynamic_pointer_cast<Parameter>(module_.by_role(name));
  }

  bool is_constant(const Expression& expression) const {
    if (expression.kind == Expression::Kind::name) return !is_tensor(expression.text);
    if (expression.kind == Expression::Kind::operation && expression.text == "?:")
      return is_constant(decided(expression));
    return std::ranges::all_of(expression.operands, [&](const Expression& operand) { return is_constant(operand); });
  }

  bool is_null(const Expression& expression) const { return is_constant(expression) && constant(expression).is_null(); }

  /// In a condition, a tensor is true.
  Data lookup(const std::string& name, bool optional) const {
    if (is_tensor(name)) return true;
    if (const auto value = named(without_shape(name))) return scope_.shape(*value);
    const Data& known = constants_of(module_);
    if (optional || is_model_wide(name) || std::ranges::count(known.as_table(), name, &Data::Entry::first) > 0)
      return known[name];
    throw Error(fmt::format("`{}` is used, but no step before sets it and the config has no such key", name));
  }

  Data constant(const Expression& expression) const {
    return evaluate(
        expression, [&](const std::string& name, bool optional) { return lookup(name, optional); },
        [&](const std::string& question, const std::string& role) {
          return question == "holds" ? Data(scope_.has(role)) : Data();
        });
  }

  const Expression& decided(const Expression& expression) const {
    return chosen_branch(expression, [&](const Expression& condition) {
      return condition.kind == Expression::Kind::name ? lookup(condition.text, true) : constant(condition);
    });
  }

  std::vector<Value> values_of(const Expression& expression) {
    const std::string& text = expression.text;
    if (is_constant(expression)) return {constant_tensor(constant(expression))};
    if (expression.kind == Expression::Kind::name) return {named(text) ? *named(text) : scope_.parameter(text)};
    if (text == "?:") return values_of(decided(expression));
    if (text == "??") return values_of(expression.operands[is_null(expression.operands[0]) ? 1 : 0]);
    std::vector<Value> inputs;
    Data keywords;
    for (const Expression& operand : expression.operands) {
      if (operand.kind == Expression::Kind::keyword) {
        keywords.set(operand.text, constant(operand.operands.front()));
      } else if (expression.kind != Expression::Kind::call || !is_null(operand)) {
        inputs.push_back(values_of(operand).front());
      }
    }
    return scope_.run(text, inputs, keywords);
  }

  Value constant_tensor(const Data& numbers) {
    if (!numbers.is_list()) return scope_.constant(numbers.as_real());
    std::vector<double> all;
    for (const Data& number : numbers.as_list()) all.push_back(number.as_real());
    return scope_.constant(all, {std::ssize(all)});
  }

  const Module& module_;
  StepScope& scope_;
  std::map<std::string, Value>& model_wide_;
  std::map<std::string, Value> named_;
};

}  // namespace

std::vector<Value> run_steps(const Module& module, StepScope& scope, std::map<std::string, Value>& model_wide) {
  return StepRunner(module, scope, model_wide).run();
}

}  // namespace shardwright
