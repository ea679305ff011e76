#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/signature.hpp>
#include <shardwright/text.hpp>

#include "program/rule_text.hpp"

namespace shardwright {
namespace {

Error bad_rule(std::string_view rule, const std::string& cause) {
  return Error(fmt::format("cannot read the rule `{}`", rule), {.cause = cause});
}

bool is_name_character(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; }

std::vector<RuleText::Tensor> read_side(std::string_view text, std::string_view rule, bool by_letter) {
  std::vector<RuleText::Tensor> tensors(1);
  while (!text.empty()) {
    RuleText::Tensor& tensor = tensors.back();
    std::size_t length = 1;
    if (text.front() == ',') {
      tensors.emplace_back();
    } else if (text.starts_with("...") && tensor.names.empty() && !tensor.has_leading) {
      tensor.has_leading = true;
      length = 3;
    } else if (is_name_character(text.front())) {
      while (length < text.size() && is_name_character(text[length]) && (!by_letter || text[length - 1] == '_'))
        ++length;
      if (contains(tensor.names, text.substr(0, length))) throw bad_rule(rule, "one tensor has a factor twice");
      tensor.names.push_back(text.substr(0, length));
    } else if (text.front() != ' ') {
      throw bad_rule(rule, fmt::format("it has `{}` where a factor should be", text.substr(0, 3)));
    }
    text.remove_prefix(length);
  }
  return tensors;
}

/// The factors met so far. Leading dims are numbered from the right, and named ones after them.
class Binding {
 public:
  Binding(std::string_view rule, const std::vector<Shape>& shapes, std::size_t leading)
      : rule_(rule), shapes_(shapes), leading_(leading, 1) {}

  [[noreturn]] void refuse(const std::string& cause) const {
    std::vector<std::string> shapes;
    for (const Shape& shape : shapes_) shapes.push_back(bracketed(shape));
    throw Error(fmt::format("the shapes {} do not fit `{}`: {}", join(shapes), rule_, cause));
  }

  Signature::Tensor input(const RuleText::Tensor& text, const Shape& shape) {
    Signature::Tensor tensor{shape, std::vector<Signature::Use>(shape.size())};
    const std::size_t leading = shape.size() - text.names.size();
    for (std::size_t d = 0; d < leading; ++d) {
      const std::size_t factor = leading - 1 - d;
      if (shape[d] == 1) continue;
      if (leading_[factor] != 1 && leading_[factor] != shape[d]) refuse("the leading dims do not broadcast");
      leading_[factor] = shape[d];
      tensor.dims[d].factor = static_cast<int>(factor);
    }
    for (std::size_t d = leading; d < shape.size(); ++d) {
      const std::string_view name = text.names[d - leading];
      if (number_of(name) == named_.size()) named_.emplace_back(name, shape[d]);
      if (named_[number_of(name)].second != shape[d])
        refuse(fmt::format("`{}` is both {} and {}", name, named_[number_of(name)].second, shape[d]));
      tensor.dims[d] = use_of(name);
    }
    return tensor;
  }

  Signature::Tensor output(const RuleText::Tensor& text) const {
    Signature::Tensor tensor;
    for (std::size_t factor = text.has_leading ? leading_.size() : 0; factor-- > 0;) {
      tensor.shape.push_back(leading_[factor]);
      tensor.dims.push_back({static_cast<int>(factor)});
    }
    for (const std::string_view name : text.names) {
      if (number_of(name) == named_.size()) throw bad_rule(rule_, fmt::format("no input has the factor `{}`", name));
      tensor.shape.push_back(named_[number_of(name)].second);
      tensor.dims.push_back(use_of(name));
    }
    return tensor;
  }

 private:
  std::size_t number_of(std::string_view name) const {
    return static_cast<std::size_t>(std::ranges::find(named_, name, &std::pair<std::string_view, std::int64_t>::first) -
                                    named_.begin());
  }

  Signature::Use use_of(std::string_view name) const {
    return {name.starts_with('_') ? Signature::never_cut : static_cast<int>(leading_.size() + number_of(name))};
  }

  std::string_view rule_;
  const std::vector<Shape>& shapes_;
  Shape leading_;
  std::vector<std::pair<std::string_view, std::int64_t>> named_;
};

}  // namespace

RuleText::RuleText(std::string_view rule) {
  const std::size_t arrow = rule.find("->");
  if (arrow == std::string_view::npos) throw bad_rule(rule, "it has no `->`");
  const bool by_letter = !contains(rule, ' ');
  inputs = read_side(rule.substr(0, arrow), rule, by_letter);
  outputs = read_side(rule.substr(arrow + 2), rule, by_letter);
}

Signature factors(std::string_view rule, const std::vector<Shape>& inputs) {
  const RuleText text(rule);
  if (inputs.size() != text.inputs.size())
    Binding(rule, inputs, 0).refuse("it takes " + plural(std::ssize(text.inputs), "input"));
  std::size_t leading = 0;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const std::size_t named = text.inputs[i].names.size();
    if (inputs[i].size() < named || (inputs[i].size() > named && !text.inputs[i].has_leading)) {
      Binding(rule, inputs, 0).refuse(fmt::format("input {} has the wrong number of dims", i));
    }
    leading = std::max(leading, inputs[i].size() - named);
  }
  Binding binding(rule, inputs, leading);
  Signature signature;
  for (std::size_t i = 0; i < inputs.size(); ++i) signature.inputs.push_back(binding.input(text.inputs[i], inputs[i]));
  for (const RuleText::Tensor& output : text.outputs) signature.outputs.push_back(binding.output(output));
  return signature;
}

}  // namespace shardwright
