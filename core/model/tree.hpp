// Reading and growing a module tree by paths.
#pragma once

#include <functional>
#include <shardwright/module.hpp>
#include <string>
#include <typeinfo>

namespace shardwright {

/// Visits every path below `branch`, parents first. Unlike a Mutator, it meets a tied node at each of its paths.
/// Returning false skips what is below a node.
void walk(const std::string& path, const Branch& branch,
          const std::function<bool(const std::string&, const NodePtr&)>& visit);

/// As dynamic_cast, but quick for the two classes that nearly all nodes have. A large model has 100,000.
template <class T>
T* node_as(Node& node) {
  const auto known = []<class Own>(Own* own) -> T* {
    if constexpr (std::is_base_of_v<T, Own>) return own;
    return nullptr;
  };
  if (&typeid(node) == &typeid(Parameter)) return known(static_cast<Parameter*>(&node));
  if (&typeid(node) == &typeid(Module)) return known(static_cast<Module*>(&node));
  return dynamic_cast<T*>(&node);
}

/// Like walk(), for the nodes of one type, and quicker: it builds no paths.
template <class T, class Visit>
void for_each_node(const Branch& branch, const Visit& visit) {
  for (const Branch::Child& child : branch.children()) {
    if (auto* node = node_as<T>(*child.node)) visit(*node);
    if (const auto* below = node_as<Branch>(*child.node)) for_each_node<T>(*below, visit);
  }
}

template <class Visit>
void for_each_block(const Branch& branch, const Visit& visit) {
  for (const Branch::Child& child : branch.children()) {
    if (const auto* module = node_as<Module>(*child.node); module != nullptr && module->is_block) {
      visit(*module);
    } else if (const auto* below = node_as<Branch>(*child.node)) {
      for_each_block(*below, visit);
    }
  }
}

/// Puts `node` at a dotted path, making the modules and lists on the way.
void insert(Branch& root, const std::string& path, NodePtr node);

}  // namespace shardwright
