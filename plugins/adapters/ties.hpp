// The places of a tree's tensors, and those that share one, such as an embedding's table and a head's weight.
#pragma once

#include <algorithm>
#include <map>
#include <shardwright/module.hpp>

namespace shardwright::lora {

/// Where a module holds a tensor.
struct Place {
  Module* module;
  std::string module_path;
  std::string name;
  /// The block that it lies in, or else the module: what lies there is on the same pipeline stage.
  Module* block;

  std::string path() const { return join_path(module_path, name); }
  std::shared_ptr<Parameter> held() const { return module->find_as<Parameter>(name); }
  bool operator==(const Place& other) const { return module == other.module && name == other.name; }
};

inline void list_places(const std::string& path, Branch& branch, Module* block, std::vector<Place>& places) {
  auto* module = dynamic_cast<Module*>(&branch);
  if (block == nullptr && module != nullptr && module->is_block) block = module;
  for (const auto& [name, node] : branch.children()) {
    if (auto* below = dynamic_cast<Branch*>(node.get())) {
      list_places(join_path(path, name), *below, block, places);
    } else if (module != nullptr && dynamic_cast<Parameter*>(node.get()) != nullptr) {
      places.push_back({module, path, name, block != nullptr ? block : module});
    }
  }
}

class Ties {
 public:
  /// In the order of the tree, in which a table comes before its head.
  explicit Ties(const std::vector<Place>& places) {
    std::map<const Node*, std::vector<Place>> by_tensor;
    for (const Place& place : places) by_tensor[place.held().get()].push_back(place);
    for (auto& [tensor, all] : by_tensor) {
      if (all.size() > 1) groups_.push_back(std::move(all));
    }
  }

  /// All that held the tensor at `place` in the beginning, the table first.
  std::vector<Place> group(const Place& place) const {
    for (const std::vector<Place>& group : groups_) {
      if (std::ranges::find(group, place) != group.end()) return group;
    }
    return {place};
  }

  /// The other places that still hold it.
  std::vector<Place> others(const Place& place) const {
    std::vector<Place> found = group(place);
    std::erase_if(found, [&](const Place& other) { return other == place || other.held() != place.held(); });
    return found;
  }

 private:
  std::vector<std::vector<Place>> groups_;
};

}  // namespace shardwright::lora
