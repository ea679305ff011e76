// What a command is given to work with.
#pragma once

#include <shardwright/open_model.hpp>
#include <shardwright/registry.hpp>
#include <shardwright/work.hpp>

#include "base/process_group.hpp"
#include "storage/originals.hpp"

namespace shardwright {

struct Context {
  const Registry& registry;
  /// Checked, in the shape of a job file.
  const Data& settings;
  Work& work;
  ProcessGroup& processes;
  /// Every checkpoint that the command has opened.
  Originals& originals;
  Account& account;

  /// The one Finder, ModelLibrary, Auditor, AdapterFormat or StagePlanReader.
  template <class T>
  const T& ask() const {
    return registry.get<T>(default_extension);
  }

  /// `other` must outlive the result.
  Context with(const Data& other) const { return {registry, other, work, processes, originals, account}; }
};

}  // namespace shardwright
