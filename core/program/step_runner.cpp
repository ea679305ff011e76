#include "program/step_runner.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "model/steps.hpp"

namespace shardwright {
namespace {

class StepRunner {
 public:
  StepRunner(const Module& module, StepScope& scope, NamedValues& model_wide)
      : module_(module), scope_(scope), model_wide_(model_wide) {}

  std::vector<Value> run() {
    const FamilySteps& block = *module_.steps;
    bind(block.inputs, scope_.inputs(), block.where);
    for (const Step& step : *block.steps) {
      // `y = c ? f(x)` is no step at all unless c holds.
      if (is_null(step.expression)) continue;
      const std::vector<Value> values = values_of(step.expression);
      if (step.results.size() == 1 && is_append(decided(step.expression))) {
        slot(step.results.front()) = values;
      } else {
        bind(step.results, values, step.where);
      }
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
    for (std::size_t i = 0; i < names.size(); ++i) slot(names[i]) = {values[i]};
  }

  std::vector<Value>& slot(const std::string& name) { return (is_model_wide(name) ? model_wide_ : named_)[name]; }

  bool is_append(const Expression& expression) const {
    return expression.kind == Expression::Kind::call && expression.text == "append" && !scope_.has(expression.text);
  }

  /// Null if no step has set it.
  const std::vector<Value>* named(std::string_view name) const {
    const auto& values = is_model_wide(name) ? model_wide_ : named_;
    const auto found = values.find(std::string(name));
    return found == values.end() ? nullptr : &found->second;
  }

  bool is_tensor(const std::string& name) const {
    return named(name) != nullptr || std::dynamic_pointer_cast<Parameter>(module_.by_role(name));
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
    if (const auto* values = named(without_shape(name))) return scope_.shape(values->front());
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
    if (expression.kind == Expression::Kind::name)
      return named(text) != nullptr ? *named(text) : std::vector{scope_.parameter(text)};
    if (text == "[]") return items_of(expression.operands[0], constant(expression.operands[1]));
    if (text == "?:") return values_of(decided(expression));
    if (text == "??") return values_of(expression.operands[is_null(expression.operands[0]) ? 1 : 0]);
    std::vector<Value> inputs;
    Data keywords;
    for (const Expression& operand : expression.operands) {
      if (operand.kind == Expression::Kind::keyword) {
        keywords.set(operand.text, constant(operand.operands.front()));
      } else if (expression.kind != Expression::Kind::call || !is_null(operand)) {
        // A list of values is as many arguments. Of a call's results, the first serves.
        const std::vector<Value> values = values_of(operand);
        const Expression& chosen = decided(operand);
        const bool is_list = chosen.kind == Expression::Kind::name || chosen.text == "[]";
        inputs.insert(inputs.end(), values.begin(), is_list ? values.end() : values.begin() + 1);
      }
    }
    return is_append(expression) ? inputs : scope_.run(text, inputs, keywords);
  }

  /// `places` is an index, which may count from the end, or a list of them.
  std::vector<Value> items_of(const Expression& list, const Data& places) {
    const std::vector<Value> all = values_of(list);
    std::vector<Value> items;
    for (const std::int64_t at : places.is_list() ? places.as_ints() : std::vector{places.as_int()}) {
      if (at >= std::ssize(all) || at < -std::ssize(all))
        throw Error(fmt::format("`{}` has {}, and no item {}", list.text, plural(std::ssize(all), "value"), at),
                    {.where = places.origin()});
      items.push_back(all[static_cast<std::size_t>(at < 0 ? at + std::ssize(all) : at)]);
    }
    if (items.empty()) throw Error(fmt::format("no item of `{}` is chosen", list.text), {.where = places.origin()});
    return items;
  }

  Value constant_tensor(const Data& numbers) {
    if (!numbers.is_list()) return scope_.constant(numbers.as_real());
    std::vector<double> all;
    for (const Data& number : numbers.as_list()) all.push_back(number.as_real());
    return scope_.constant(all, {std::ssize(all)});
  }

  const Module& module_;
  StepScope& scope_;
  NamedValues& model_wide_;
  NamedValues named_;
};

}  // namespace

std::vector<Value> run_steps(const Module& module, StepScope& scope, NamedValues& model_wide) {
  return StepRunner(module, scope, model_wide).run();
}

}  // namespace shardwright
