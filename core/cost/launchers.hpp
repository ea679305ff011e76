// The frameworks that a layout can be exported to. Each runs only some layouts, and the search keeps to those.
#pragma once

#include "cost/search.hpp"

namespace shardwright::cost {

/// What is to be launched.
struct Launch {
  Estimator& estimator;
  const Training& training;
  const Candidate& candidate;
  const Registry& registry;
  /// The job that was searched, with its model as a name or an absolute path.
  const Data& job;
};

struct Launcher {
  std::string_view name;
  /// The profile to estimate with, unless the user names one.
  const char* stack;
  bool (*allows)(const Layout&, const Training&, const Workload&);
  PipelineRules rules;
  std::string (*write)(const Launch&);
};

/// Throws for an unknown name, suggesting the nearest.
const Launcher& launcher_named(const Data& name);

}  // namespace shardwright::cost
