#include "checkpoint/tree_watch.hpp"

#include "model/encoded.hpp"
#include "model/tree.hpp"

namespace shardwright {

TreeWatch::TreeWatch(const Module& root) {
  const auto add = [&](const std::string& name, const Parameter& one) {
    tensors_.emplace(name, Seen{one.dtype, one.shape(), one.source});
  };
  walk("", root, [&](const std::string& path, const NodePtr& node) {
    const auto* parameter = node_as<Parameter>(*node);
    if (parameter == nullptr) return true;
    if (!parameter->encoded) {
      add(parameter->name.empty() ? path : parameter->name, *parameter);
    } else {
      for (const auto& packed : parameter->encoded->tensors) add(packed->name, *packed);
    }
    return true;
  });
}

void TreeWatch::account_for(const Module& root, const std::string& why_changed, const std::string& why_gone,
                            Account& account) const {
  const TreeWatch now(root);
  for (const auto& [name, seen] : now.tensors_) {
    if (const auto before = tensors_.find(name); before == tensors_.end() || before->second != seen)
      account.change(name, why_changed);
  }
  for (const auto& before : tensors_) {
    if (!now.tensors_.contains(before.first)) account.leave_out(before.first, why_gone);
  }
}

}  // namespace shardwright
