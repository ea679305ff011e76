#include "model/expression.hpp"

#include <fmt/format.h>

#include <cmath>
#include <shardwright/checked.hpp>
#include <shardwright/error.hpp>

#include "model/functions.hpp"

namespace shardwright {
namespace {

using Kind = Expression::Kind;

constexpr std::int64_t max_value_bytes = 1 << 20;

std::int64_t bytes_held(const Data& value) {
  std::int64_t bytes = std::int64_t{sizeof value} + (value.is_text() ? std::ssize(value.as_text()) : 0);
  if (value.is_list()) {
    for (const Data& item : value.as_list()) bytes += bytes_held(item);
  } else if (value.is_table()) {
    for (const auto& [key, item] : value.as_table()) bytes += std::ssize(key) + bytes_held(item);
  }
  return bytes;
}

bool is_true(const Data& value) {
  if (value.is_list()) return !value.as_list().empty();
  if (value.is_table()) return !value.as_table().empty();
  return value.is_bool() ? value.as_bool() : !value.is_null();
}

Data arithmetic(char symbol, const Data& a, const Data& b) {
  if ((symbol == '/' || symbol == '%') && b.as_real() == 0)
    throw Error("a size is divided by zero", {.where = b.origin()});
  if (a.is_int() && b.is_int()) {
    const std::int64_t x = a.as_int();
    const std::int64_t y = b.as_int();
    switch (symbol) {
      case '+':
        return checked_add(x, y);
      case '-':
        return checked_add(x, checked_multiply(y, -1));
      case '*':
        return checked_multiply(x, y);
      default:
        return symbol == '/' ? x / b.as_count() : x % b.as_count();
    }
  }
  switch (symbol) {
    case '+':
      return a.as_real() + b.as_real();
    case '-':
      return a.as_real() - b.as_real();
    case '*':
      return a.as_real() * b.as_real();
    default:
      return symbol == '/' ? a.as_real() / b.as_real() : std::fmod(a.as_real(), b.as_real());
  }
}

Data binary(const std::string& symbol, const Data& a, const Data& b) {
  if (symbol == "==" || symbol == "!=")
    return (a.is_number() && b.is_number() ? a.as_real() == b.as_real() : a == b) == (symbol == "==");
  if (symbol == "<") return a.as_real() < b.as_real();
  if (symbol == ">") return a.as_real() > b.as_real();
  if (symbol == "<=") return a.as_real() <= b.as_real();
  if (symbol == ">=") return a.as_real() >= b.as_real();
  return symbol == "[]" ? item_of(a, b) : arithmetic(symbol.front(), a, b);
}

Data evaluate(const Expression& expression, const Lookup& lookup, const Ask& ask, bool optional) {
  const std::string& text = expression.text;
  const auto operand = [&](std::size_t i, bool may_lack = false) {
    return evaluate(expression.operands[i], lookup, ask, may_lack);
  };
  if (expression.kind == Kind::literal) return expression.value;
  if (expression.kind == Kind::name) return lookup(text, optional);
  if (expression.kind == Kind::call) {
    Data::List arguments;
    for (std::size_t i = 0; i < expression.operands.size(); ++i) arguments.push_back(operand(i, takes_absent(text, i)));
    const bool may_ask = ask && arguments.size() == 1 && arguments[0].is_text();
    if (Data answer = may_ask ? ask(text, arguments[0].as_text()) : Data(); !answer.is_null()) return answer;
    if (std::optional<Data> result = call_function(text, arguments)) return std::move(*result);
  }
  if (expression.kind != Kind::operation)
    throw Error(
        fmt::format("`{}` cannot be computed from the config", text),
        {.works = fmt::format("operators, {}, has('key'), stored('path') and shape('path')", function_forms())});

  if (text == "list") {
    Data::List items;
    for (std::size_t i = 0; i < expression.operands.size(); ++i) items.push_back(operand(i));
    Data list = std::move(items);
    require_modest(list);
    return list;
  }
  if (text == "??") {
    const Data first = operand(0, true);
    return first.is_null() ? operand(1, optional) : first;
  }
  // A key that is absent counts as false.
  if (text == "?:") return operand(is_true(operand(0, true)) ? 1 : 2, optional);
  if (text == "!") return !is_true(operand(0, true));
  if (text == "&&") return is_true(operand(0, true)) && is_true(operand(1, true));
  if (text == "||") return is_true(operand(0, true)) || is_true(operand(1, true));
  // An item of a list that is absent is absent too.
  const Data left = operand(0, optional && text == "[]");
  if (optional && text == "[]" && left.is_null()) return {};
  return binary(text, left, operand(1));
}

}  // namespace

Data evaluate(const Expression& expression, const Lookup& lookup, const Ask& ask) {
  return evaluate(expression, lookup, ask, false);
}

Data evaluate_text(const Data& text, const Lookup& lookup) { return evaluate(parse_expression(text), lookup); }

void require_modest(const Data& value) {
  if (bytes_held(value) > max_value_bytes)
    throw Error("a computed value takes more than 1 MiB", {.where = value.origin()});
}

const Expression& chosen_branch(const Expression& expression, const std::function<Data(const Expression&)>& value_of) {
  if (expression.kind != Kind::operation || expression.text != "?:") return expression;
  return chosen_branch(expression.operands[is_true(value_of(expression.operands[0])) ? 1 : 2], value_of);
}

}  // namespace shardwright
