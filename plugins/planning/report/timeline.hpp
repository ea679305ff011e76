// A picture of one step: what each stage does when, and its memory on the same time axis.
#pragma once

#include <string>

#include "pipeline/simulator.hpp"

namespace shardwright::report {

/// A step may have too many tasks to be worth drawing.
bool is_drawable(const pipeline::TaskGraph& graph);
void require_drawable(const pipeline::TaskGraph& graph);

/// A whole SVG document. `title` may be any text.
std::string timeline_svg(const pipeline::TaskGraph& graph, const pipeline::Timeline& timeline, double limit_mb,
                         std::string_view title);

}  // namespace shardwright::report
