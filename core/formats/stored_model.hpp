// Tensors as a format will store them, and where their values come from.
#pragma once

#include <map>
#include <memory>
#include <shardwright/format.hpp>
#include <shardwright/source.hpp>

namespace shardwright {

struct StoredModel {
  Plan plan;
  /// One for each of the plan's tensors.
  std::vector<std::shared_ptr<const Source>> sources;
  /// Of the tensors that are training state.
  std::map<std::string, StateEntry> entries;
  std::vector<std::string> notes;

  void add(PlannedTensor tensor, std::shared_ptr<const Source> source) {
    plan.tensors.push_back(std::move(tensor));
    sources.push_back(std::move(source));
  }
};

}  // namespace shardwright
