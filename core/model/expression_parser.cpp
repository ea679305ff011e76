#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <shardwright/error.hpp>

#include "model/expression.hpp"

namespace shardwright {
namespace {

using Kind = Expression::Kind;

/// Bounds the depth of recursion too.
constexpr std::size_t max_length = 1000;

/// From the loosest binding to the tightest. Longer operators come before their prefixes.
const std::array<std::vector<std::string_view>, 6>& binary_levels() {
  static const std::array<std::vector<std::string_view>, 6> levels{
      {{"||"}, {"&&"}, {"==", "!=", "<=", ">=", "<", ">"}, {"??"}, {"+", "-"}, {"*", "/", "%"}}};
  return levels;
}

Expression operation(std::string_view symbol, std::vector<Expression> operands) {
  return {.kind = Kind::operation, .text = std::string(symbol), .operands = std::move(operands)};
}

/// A list in braces would copy the operands.
template <std::same_as<Expression>... Operands>
Expression operation(std::string_view symbol, Operands... operands) {
  std::vector<Expression> all;
  all.reserve(sizeof...(operands));
  (all.push_back(std::move(operands)), ...);
  return operation(symbol, std::move(all));
}

class Parser {
 public:
  explicit Parser(const Data& source) : source_(source), rest_(source.as_text()) {
    if (rest_.size() > max_length) fail(fmt::format("at most {} characters", max_length));
  }

  Expression whole() {
    Expression result = conditional();
    skip_spaces();
    if (!rest_.empty()) fail("an operator or the end");
    return result;
  }

  Step step() {
    Step step;
    do {
      step.results.push_back(name());
      if (step.results.back().empty()) fail("a name for the result");
    } while (take(","));
    expect("=");
    step.expression = whole();
    step.where = source_.origin();
    return step;
  }

 private:
  [[noreturn]] void fail(const std::string& wanted) const {
    throw Error(fmt::format("cannot read the expression `{}`", source_.as_text().substr(0, 200)),
                {.where = source_.origin(),
                 .cause = fmt::format("expected {} {}", wanted,
                                      rest_.empty() ? "at its end" : fmt::format("before `{}`", rest_.substr(0, 20)))});
  }

  void skip_spaces() { rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size())); }

  bool take(std::string_view symbol) {
    skip_spaces();
    if (!rest_.starts_with(symbol)) return false;
    rest_.remove_prefix(symbol.size());
    return true;
  }

  void expect(std::string_view symbol) {
    if (!take(symbol)) fail(fmt::format("`{}`", symbol));
  }

  std::string name() {
    skip_spaces();
    const auto fits = [](unsigned char c, bool first) {
      return std::isalpha(c) != 0 || c == '_' || (!first && (std::isdigit(c) != 0 || c == '.'));
    };
    std::size_t length = 0;
    while (length < rest_.size() && fits(static_cast<unsigned char>(rest_[length]), length == 0)) ++length;
    std::string word(rest_.substr(0, length));
    rest_.remove_prefix(length);
    return word;
  }

  /// `a ? b : c`, where a missing `: c` means null.
  Expression conditional() {
    Expression condition = binary(0);
    if (!take("?")) return condition;
    Expression chosen = conditional();
    return operation("?:", std::move(condition), std::move(chosen), take(":") ? conditional() : Expression{});
  }

  Expression binary(std::size_t level) {
    if (level == binary_levels().size()) return unary();
    Expression left = binary(level + 1);
    while (!rest_.empty()) {
      const auto& symbols = binary_levels()[level];
      const auto symbol = std::ranges::find_if(symbols, [&](std::string_view s) { return take(s); });
      if (symbol == symbols.end()) return left;
      Expression right = binary(level + 1);
      left = operation(*symbol, std::move(left), std::move(right));
    }
    return left;
  }

  Expression unary() {
    if (take("!")) return operation("!", {unary()});
    if (take("-")) return operation("*", {{.value = -1}, unary()});
    Expression value = primary();
    while (take("[")) {
      value = operation("[]", {std::move(value), conditional()});
      expect("]");
    }
    return value;
  }

  Expression primary() {
    if (take("(")) {
      Expression inner = conditional();
      expect(")");
      return inner;
    }
    if (take("[")) return operation("list", arguments("]"));
    if (take("'")) {
      const std::string_view text = rest_.substr(0, rest_.find('\''));
      rest_.remove_prefix(text.size());
      expect("'");
      return {.value = text};
    }
    std::string word = name();
    if (word.empty()) return {.value = number()};
    if (word == "null") return {};
    if (word == "true" || word == "false") return {.value = word == "true"};
    if (take("(")) return {.kind = Kind::call, .text = std::move(word), .operands = arguments(")")};
    return {.kind = Kind::name, .text = std::move(word)};
  }

  Data number() {
    double real = 0;
    std::int64_t integer = 0;
    const char* end = rest_.data() + rest_.size();
    const auto as_real = std::from_chars(rest_.data(), end, real);
    const auto as_integer = std::from_chars(rest_.data(), end, integer);
    if (as_real.ec != std::errc{}) fail("a number, a name or 'text'");
    rest_ = {as_real.ptr, end};
    return as_integer.ec == std::errc{} && as_integer.ptr == as_real.ptr ? Data(integer) : Data(real);
  }

  std::vector<Expression> arguments(std::string_view closing) {
    std::vector<Expression> all;
    if (take(closing)) return all;
    do {
      Expression argument = conditional();
      if (argument.kind == Kind::name && take("="))
        argument = {.kind = Kind::keyword, .text = argument.text, .operands = {conditional()}};
      all.push_back(std::move(argument));
    } while (take(","));
    expect(closing);
    return all;
  }

  const Data& source_;
  std::string_view rest_;
};

}  // namespace

Expression parse_expression(const Data& text) { return Parser(text).whole(); }
Step parse_step(const Data& text) { return Parser(text).step(); }

}  // namespace shardwright
