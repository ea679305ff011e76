#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/mutator.hpp>

namespace shardwright {

using std::dynamic_pointer_cast;
using std::shared_ptr;

struct Mutator::Walk {
  NodePtr visit(Mutator& mutator, const std::string& path, const NodePtr& node) {
    // A null replacement marks a node whose hook has not returned yet.
    const auto [entry, is_new] = replacements.emplace(node, nullptr);
    if (!is_new && !entry->second) throw Error(fmt::format("the module tree has a cycle: `{}` contains itself", path));
    if (is_new) entry->second = dispatch(mutator, path, node);
    if (!entry->second)
      throw Error(fmt::format("a mutator returned nothing for `{}`", path),
                  {.works = "return the node itself to keep it"});
    return entry->second;
  }

  static NodePtr dispatch(Mutator& mutator, const std::string& path, const NodePtr& node) {
    if (const auto as = dynamic_pointer_cast<Parameter>(node)) return mutator.visit_parameter(path, as);
    if (const auto as = dynamic_pointer_cast<Module>(node)) return mutator.visit_module(path, as);
    if (const auto as = dynamic_pointer_cast<Effect>(node)) return mutator.visit_effect(path, as);
    if (const auto as = dynamic_pointer_cast<ModuleList>(node)) return mutator.visit_module_list(path, as);
    if (const auto as = dynamic_pointer_cast<ModuleDict>(node)) return mutator.visit_module_dict(path, as);
    if (const auto as = dynamic_pointer_cast<ParameterList>(node)) return mutator.visit_parameter_list(path, as);
    if (const auto as = dynamic_pointer_cast<ParameterDict>(node)) return mutator.visit_parameter_dict(path, as);
    throw Error(fmt::format("`{}` is none of the seven kinds of node", path));
  }

  std::map<NodePtr, NodePtr> replacements;
};

Mutator::Mutator() : walk_(std::make_unique<Walk>()) {}
Mutator::~Mutator() = default;

NodePtr Mutator::apply(const std::string& name, const NodePtr& root) {
  *walk_ = {};
  NodePtr result = walk_->visit(*this, name, root);
  *walk_ = {};
  return result;
}

NodePtr Mutator::visit_children(const std::string& path, const shared_ptr<Branch>& branch) {
  // A copy, since a hook may add to the branch.
  for (const auto& [name, node] : std::vector(branch->children()))
    branch->set(name, walk_->visit(*this, join_path(path, name), node));
  return branch;
}

NodePtr Mutator::visit_parameter(const std::string& /*path*/, const shared_ptr<Parameter>& node) { return node; }
NodePtr Mutator::visit_effect(const std::string& /*path*/, const shared_ptr<Effect>& node) { return node; }
NodePtr Mutator::visit_module(const std::string& path, const shared_ptr<Module>& node) {
  return visit_children(path, node);
}
NodePtr Mutator::visit_module_list(const std::string& path, const shared_ptr<ModuleList>& node) {
  return visit_children(path, node);
}
NodePtr Mutator::visit_module_dict(const std::string& path, const shared_ptr<ModuleDict>& node) {
  return visit_children(path, node);
}
NodePtr Mutator::visit_parameter_list(const std::string& path, const shared_ptr<ParameterList>& node) {
  return visit_children(path, node);
}
NodePtr Mutator::visit_parameter_dict(const std::string& path, const shared_ptr<ParameterDict>& node) {
  return visit_children(path, node);
}

}  // namespace shardwright
