// The tensors that several modules of a tree share, such as an embedding's table and a head's weight.
#pragma once

#include <map>
#include <shardwright/module.hpp>

namespace shardwright::lora {

/// Where a module holds a tensor.
struct Place {
  Module* module;
  std::string module_path;
  std::string name;

  std::string path() const { return join_path(module_path, name); }
  std::shared_ptr<Parameter> held() const { return module->find_as<Parameter>(name); }
};

class Ties {
 public:
  explicit Ties(Module& root) {
    std::map<const Node*, std::vector<Place>> places;
    list("", root, places);
    for (const auto& [tensor, all] : places) {
      if (all.size() > 1) tied_.insert(tied_.end(), all.begin(), all.end());
    }
  }

  /// The other places that still hold the tensor at `place`.
  std::vector<Place> others(const Place& place) const {
    std::vector<Place> found;
    for (const Place& other : tied_) {
      if ((other.module != place.module || other.name != place.name) && other.held() == place.held())
        found.push_back(other);
    }
    return found;
  }

 private:
  static void list(const std::string& path, Branch& branch, std::map<const Node*, std::vector<Place>>& places) {
    auto* module = dynamic_cast<Module*>(&branch);
    for (const auto& [name, node] : branch.children()) {
      if (auto* below = dynamic_cast<Branch*>(node.get())) {
        list(join_path(path, name), *below, places);
      } else if (module != nullptr) {
        places[node.get()].push_back({module, path, name});
      }
    }
  }

  std::vector<Place> tied_;
};

}  // namespace shardwright::lora
