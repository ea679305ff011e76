#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/module.hpp>

#include "base/text.hpp"

namespace shardwright {
namespace {

/// Matches `items` against `pattern`, in which a wildcard stands for any run of items. Going back only to the
/// last wildcard is enough, and keeps this quadratic at worst.
template <class Sequence, class IsWildcard, class Fits>
bool glob(const Sequence& pattern, const Sequence& items, IsWildcard is_wildcard, Fits fits) {
  std::size_t p = 0;
  std::size_t after_wildcard = 0;
  std::size_t retry = 0;
  for (std::size_t i = 0; i < items.size();) {
    if (p < pattern.size() && is_wildcard(pattern[p])) {
      after_wildcard = ++p;
      retry = i;
    } else if (p < pattern.size() && fits(pattern[p], items[i])) {
      ++p;
      ++i;
    } else if (after_wildcard > 0) {
      p = after_wildcard;
      i = ++retry;
    } else {
      return false;
    }
  }
  while (p < pattern.size() && is_wildcard(pattern[p])) ++p;
  return p == pattern.size();
}

bool name_matches(const std::string& pattern, const std::string& name) {
  return glob(
      pattern, name, [](char c) { return c == '*'; }, std::equal_to{});
}

}  // namespace

Node::~Node() = default;
Parameter::~Parameter() = default;
Effect::~Effect() = default;
Branch::~Branch() = default;
Module::~Module() = default;
ModuleList::~ModuleList() = default;
ModuleDict::~ModuleDict() = default;
ParameterList::~ParameterList() = default;
ParameterDict::~ParameterDict() = default;

Shape Parameter::shape() const {
  Shape sizes;
  sizes.reserve(dims.size());
  for (const Dim& dim : dims) sizes.push_back(dim.size);
  return sizes;
}

void Branch::set(const std::string& name, NodePtr node) {
  if (!node) throw Error(fmt::format("the child `{}` is null", name));
  const auto [position, is_new] = positions_.emplace(name, children_.size());
  if (is_new) children_.push_back({name, nullptr});
  children_[position->second].node = std::move(node);
}

void Branch::append(NodePtr node) { set(std::to_string(children_.size()), std::move(node)); }

NodePtr Branch::find(std::string_view path) const {
  if (const auto direct = positions_.find(path); direct != positions_.end()) return children_[direct->second].node;
  const std::size_t dot = path.find('.');
  const auto first = dot == std::string_view::npos ? positions_.end() : positions_.find(path.substr(0, dot));
  const auto* branch =
      first == positions_.end() ? nullptr : dynamic_cast<const Branch*>(children_[first->second].node.get());
  return branch != nullptr ? branch->find(path.substr(dot + 1)) : nullptr;
}

NodePtr Module::by_role(const std::string& role) const {
  const auto found = roles.find(role);
  return found == roles.end() ? nullptr : find(found->second.path);
}

std::string join_path(std::string_view parent, std::string_view name) {
  return parent.empty() ? std::string(name) : fmt::format("{}.{}", parent, name);
}

bool path_matches(std::string_view pattern, std::string_view path) {
  std::vector<std::string> names = split(pattern, '.');
  // "a.**" is what lies below a, not a itself.
  if (names.back() == "**") names.emplace_back("*");
  return glob(
      names, split(path, '.'), [](const std::string& name) { return name == "**"; }, name_matches);
}

}  // namespace shardwright
