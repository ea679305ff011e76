// Expressions, parsed: sizes computed from a config, and the steps of a forward pass.
#pragma once

#include <functional>
#include <shardwright/data.hpp>
#include <shardwright/expression.hpp>
#include <string>
#include <vector>

namespace shardwright {

struct Expression {
  enum class Kind : std::uint8_t {
    literal,
    name,
    /// `text` is the operator: "+", "??", "?:", "[]" (an index), "list", and so on.
    operation,
    call,
    /// `text = operands[0]` among a call's arguments.
    keyword,
  };

  Kind kind = Kind::literal;
  std::string text{};
  Data value{};
  std::vector<Expression> operands{};
};

/// `a, b = expression`
struct Step {
  std::vector<std::string> results;
  Expression expression;
  std::string where{};
};

/// Errors point at `text`'s origin.
Expression parse_expression(const Data& text);
Step parse_step(const Data& text);

/// Answers a question about the checkpoint, such as `stored('path')`; null if there is no such question.
using Ask = std::function<Data(const std::string& question, const std::string& name)>;

Data evaluate(const Expression& expression, const Lookup& lookup, const Ask& ask = {});

/// What is left of `c ? a : b` once `value_of` has given the conditions.
const Expression& chosen_branch(const Expression& expression, const std::function<Data(const Expression&)>& value_of);

/// Throws for a value that is too large. Names that each list the one before twice would double it without end.
void require_modest(const Data& value);

}  // namespace shardwright
