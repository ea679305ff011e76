// A picture of one step: what each stage does when, and its memory on the same time axis.
#pragma once

#include <string>

#include "pipeline/simulator.hpp"

namespace shardwright::pipeline {

/// Throws for a step with too many tasks to be worth drawing.
void require_drawable(const TaskGraph& graph);

/// A whole SVG document. `title` may be any text.
std::string timeline_svg(const TaskGraph& graph, const Timeline& timeline, double limit_mb, std::string_view title);

}  // namespace shardwright::pipeline
