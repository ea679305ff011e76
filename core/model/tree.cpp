#include "model/tree.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

namespace shardwright {
namespace {

constexpr std::size_t max_path_depth = 32;

NodePtr branch_for(std::string_view rest, const Node& leaf) {
  const std::size_t dot = rest.find('.');
  if (!is_digits(rest.substr(0, dot))) return std::make_shared<Module>();
  if (dot == std::string_view::npos && dynamic_cast<const Parameter*>(&leaf) != nullptr)
    return std::make_shared<ParameterList>();
  return std::make_shared<ModuleList>();
}

/// All paths are built in one buffer.
void walk_below(std::string& path, const Branch& branch,
                const std::function<bool(const std::string&, const NodePtr&)>& visit) {
  const std::size_t length = path.size();
  for (const auto& [name, node] : branch.children()) {
    path.append(length == 0 ? "" : ".").append(name);
    if (const auto* below = node_as<Branch>(*node); visit(path, node) && below != nullptr) {
      if (is_pathless(name)) path.resize(length);
      walk_below(path, *below, visit);
    }
    path.resize(length);
  }
}

}  // namespace

std::string_view stem_of(std::string_view path) {
  if (!path.ends_with(')')) return path;
  const std::size_t dot = path.rfind('.');
  if (dot == std::string_view::npos) return is_pathless(path) ? std::string_view() : path;
  return is_pathless(path.substr(dot + 1)) ? path.substr(0, dot) : path;
}

void walk(const std::string& path, const Branch& branch,
          const std::function<bool(const std::string&, const NodePtr&)>& visit) {
  std::string buffer(stem_of(path));
  walk_below(buffer, branch, visit);
}

void insert(Branch& root, const std::string& path, NodePtr node) {
  Branch* branch = &root;
  std::string_view rest = path;
  // A checkpoint's names need not form a tree: "a" and "a.b" may both be tensors. What is left of such a name,
  // of a very deep one, or of one with parentheses, becomes one child's name.
  for (std::size_t depth = 0; depth < max_path_depth; ++depth) {
    const std::size_t dot = rest.find('.');
    if (dot == std::string_view::npos || dot == 0) break;
    const std::string name(rest.substr(0, dot));
    if (is_pathless(name)) break;
    if (!branch->find(name)) branch->set(name, branch_for(rest.substr(dot + 1), *node));
    auto* next = dynamic_cast<Branch*>(branch->find(name).get());
    if (next == nullptr) break;
    branch = next;
    rest.remove_prefix(dot + 1);
  }
  if (branch->find(rest)) throw Error(fmt::format("two parts of the model have the path `{}`", path));
  branch->set(std::string(rest), std::move(node));
}

}  // namespace shardwright
