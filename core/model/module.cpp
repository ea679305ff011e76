#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/module.hpp>
#include <shardwright/text.hpp>

#include "model/tree.hpp"

namespace shardwright {
namespace {

/// Most branches have a child or two, and an index would be larger than they are.
constexpr std::size_t most_unindexed = 8;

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
  if (const std::size_t position = position_of(name); position < children_.size()) {
    children_[position].node = std::move(node);
    return;
  }
  has_pathless_ = has_pathless_ || is_pathless(name);
  children_.push_back({name, std::move(node)});
  for (std::size_t i = positions_.size(); children_.size() > most_unindexed && i < children_.size(); ++i)
    positions_.emplace(children_[i].name, i);
}

std::size_t Branch::position_of(std::string_view name) const {
  if (positions_.empty()) return std::ranges::find(children_, name, &Child::name) - children_.begin();
  const auto found = positions_.find(name);
  return found == positions_.end() ? children_.size() : found->second;
}

void Branch::append(NodePtr node) { set(std::to_string(children_.size()), std::move(node)); }

NodePtr Branch::find(std::string_view path) const {
  if (const std::size_t direct = position_of(path); direct < children_.size()) return children_[direct].node;
  const std::size_t dot = path.find('.');
  const std::size_t first = dot == std::string_view::npos ? children_.size() : position_of(path.substr(0, dot));
  const auto* branch = first == children_.size() ? nullptr : dynamic_cast<const Branch*>(children_[first].node.get());
  NodePtr found = branch != nullptr ? branch->find(path.substr(dot + 1)) : nullptr;
  for (auto child = children_.begin(); has_pathless_ && !found && child != children_.end(); ++child) {
    const auto* pathless = is_pathless(child->name) ? dynamic_cast<const Branch*>(child->node.get()) : nullptr;
    if (pathless != nullptr) found = pathless->find(path);
  }
  return found;
}

NodePtr Module::by_role(const std::string& role) const {
  const auto found = roles.find(role);
  return found == roles.end() ? nullptr : find(found->second.path);
}

std::string join_path(std::string_view parent, std::string_view name) {
  parent = stem_of(parent);
  std::string path;
  path.reserve(parent.size() + 1 + name.size());
  path.append(parent).append(parent.empty() ? "" : ".").append(name);
  return path;
}

}  // namespace shardwright
