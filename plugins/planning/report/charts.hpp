// The pictures in a report, as SVG.
#pragma once

#include <shardwright/spec.hpp>

#include "report/page.hpp"

namespace shardwright::report {

struct Bar {
  std::string label;
  /// One for each part.
  std::vector<double> values;
};

/// `limit` is drawn as a line, unless it is 0.
Markup stacked_bars(const std::vector<std::string>& parts, const std::vector<Bar>& bars, const std::string& unit,
                    double limit);

struct Point {
  /// Drawn beside it, and shown on hovering.
  std::string label;
  std::string description;
  double memory = 0;
  double time = 0;
  bool is_warning = false;
};

Markup time_against_memory(const std::vector<Point>& points, const std::string& memory_axis,
                           const std::string& time_axis, double limit);

/// The tensor as a rectangle, with a colour for each rank that holds another part of it.
Markup cut_picture(const Spec& spec, const Shape& shape, const Mesh& mesh);

}  // namespace shardwright::report
