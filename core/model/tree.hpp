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

/// Puts `node` at a dotted path, making the modules and lists on the way.
void insert(Branch& root, const std::string& path, NodePtr node);

}  // namespace shardwright
