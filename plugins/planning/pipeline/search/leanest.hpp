// The plan that needs the least memory: a start that fits if any does, and the answer when none does.
#pragma once

#include <shardwright/work.hpp>

#include "pipeline/search/draft.hpp"

namespace shardwright::pipeline {

struct Leanest {
  Sketch sketch;
  double peak_mb = 0;
  /// Whether every leaner plan was ruled out.
  bool proven = false;

  bool fits(const Problem& problem) const;
};

/// It stops early at a plan that fits the problem's limit. Otherwise the limit does not affect the result.
Leanest find_leanest(const Problem& problem, const TaskGraph& graph, Menus& menus, Work& work);

}  // namespace shardwright::pipeline
