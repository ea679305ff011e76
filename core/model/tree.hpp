// Reading and growing a module tree by paths.
#pragma once

#include <shardwright/module.hpp>
#include <string>
#include <string_view>
#include <typeinfo>

namespace shardwright {

/// Whether a child of this name has no path of its own.
inline bool is_pathless(std::string_view name) { return name.starts_with('(') && name.ends_with(')'); }

/// What the paths below the node at `path` start with.
std::string_view stem_of(std::string_view path);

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
