// What a layer would hold, before anything is built or bound.
#pragma once

#include <map>
#include <set>
#include <shardwright/layer.hpp>
#include <string>
#include <vector>

namespace shardwright {

struct Declared final : Declaration {
  struct Child {
    std::string kind;
    Data attributes;
    Dims dims;
  };

  Dims dims;
  /// The names of each one's dims, in the order declared.
  std::vector<std::vector<std::string>> parameters;
  std::map<std::string, Child> children;
  std::set<std::string> stacks;

  void dim(const std::string& name, Dim dim) override { dims.insert_or_assign(name, std::move(dim)); }
  void parameter(const std::string& /*role*/, const std::vector<std::string>& names) override {
    parameters.push_back(names);
  }
  void keep_precision(const std::string& /*role*/) override {}
  void child(const std::string& role, const std::string& kind, Data attributes, Dims handed) override {
    children[role] = {kind, std::move(attributes), std::move(handed)};
  }
  void stack(const std::string& role, const std::string& /*dim*/, const std::string& /*kind*/,
             Data /*attributes*/) override {
    stacks.insert(role);
  }
  void state(const std::string& /*role*/, const std::vector<std::string>& /*dims*/) override {}
  void effect(const std::string& /*role*/, const std::string& /*kind*/) override {}
};

}  // namespace shardwright
