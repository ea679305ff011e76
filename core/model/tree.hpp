// Reading and growing a module tree by paths.
#pragma once

#include <functional>
#include <shardwright/module.hpp>
#include <string>

namespace shardwright {

/// Visits every path below `branch`, parents first. Unlike a Mutator, it meets a tied node at each of its paths.
/// Returning false skips what is below a node.
void walk(const std::string& path, const Branch& branch,
          const std::function<bool(const std::string&, const NodePtr&)>& visit);

/// Like walk(), for the nodes of one type, and quicker: it builds no paths.
template <class T, class Visit>
void for_each_node(const Branch& branch, const Visit& visit) {
  for (const Branch::Child& child : branch.children()) {
    if (auto* node = dynamic_cast<T*>(child.node.get())) visit(*node);
    if (const auto* below = dynamic_cast<const Branch*>(child.node.get())) for_each_node<T>(*below, visit);
  }
}

/// Puts `node` at a dotted path, making the modules and lists on the way.
void insert(Branch& root, const std::string& path, NodePtr node);

}  // namespace shardwright
