#include "report/charts.hpp"

#include <fmt/format.h>

#include <array>
#include <cmath>
#include <numeric>
#include <shardwright/text.hpp>

#include "report/canvas.hpp"

namespace shardwright::report {
namespace {

/// Paul Tol's "muted" scheme, which people with any common colour blindness can tell apart.
constexpr std::array colours{"#332288", "#88ccee", "#44aa99", "#ddcc77", "#cc6677", "#aa4499", "#bbbbbb", "#117733"};
constexpr double chart_width = 1240;
constexpr double left = 80;
constexpr double plot_width = 1030;

const char* colour_of(std::size_t part) { return colours.at(part % colours.size()); }

std::string label_style(const char* anchor = "start", bool is_warning = false) {
  return fmt::format(R"( text-anchor="{}" fill="{}")", anchor, is_warning ? warning_colour : "#1c2430");
}

/// Upright lines from 0 to `most`, and the limit among them.
void draw_scale(Canvas& canvas, double most, double limit, double top, double bottom, const std::string& name) {
  const double step = tick_step(most);
  for (int tick = 0; tick * step <= most; ++tick) {
    const double x = left + plot_width * tick * step / most;
    canvas.grid_line(fmt::format("M{:.1f} {}V{}", x, top, bottom));
    canvas.text(x, bottom + 15, fmt::format("{:g}", tick * step), label_style("middle"));
  }
  canvas.text(left + plot_width / 2, bottom + 32, name, label_style("middle"));
  if (limit == 0) return;
  const double x = left + plot_width * limit / most;
  canvas.limit_line(fmt::format("M{:.1f} {}V{}", x, top - 4, bottom));
  canvas.text(x, top - 8, "limit", label_style("middle", true));
}

double total_of(const Bar& bar) { return std::accumulate(bar.values.begin(), bar.values.end(), 0.0); }

}  // namespace

Markup stacked_bars(const std::vector<std::string>& parts, const std::vector<Bar>& bars, const std::string& unit,
                    double limit) {
  constexpr double top = 26;
  constexpr double row = 20;
  const double most = std::max({limit, total_of(std::ranges::max(bars, {}, total_of)), 1e-9});
  const double bottom = top + row * static_cast<double>(bars.size());
  Canvas canvas;
  draw_scale(canvas, most, limit, top, bottom, unit);
  double x = left;
  for (std::size_t part = 0; part < parts.size(); ++part) {
    if (std::ranges::none_of(bars, [&](const Bar& bar) { return bar.values[part] > 0; })) continue;
    canvas.box(x, 4, 12, 12, colour_of(part), parts[part]);
    canvas.text(x + 17, 14, parts[part], label_style());
    x += 105;
  }
  double y = top;
  for (const Bar& bar : bars) {
    canvas.text(left - 8, y + 14, bar.label, label_style("end"));
    x = left;
    for (std::size_t part = 0; part < parts.size(); ++part) {
      const double width = plot_width * bar.values[part] / most;
      canvas.box(x, y + 2, width, row - 4, colour_of(part),
                 fmt::format("{}: {:.4g} {}", parts[part], bar.values[part], unit));
      x += width;
    }
    canvas.text(left + plot_width + 10, y + 14, fmt::format("{:.4g} {}", total_of(bar), unit),
                label_style("start", limit > 0 && total_of(bar) > limit));
    y += row;
  }
  return {canvas.figure(chart_width, bottom + 40)};
}

Markup time_against_memory(const std::vector<Point>& points, const std::string& memory_axis,
                           const std::string& time_axis, double limit) {
  constexpr double top = 26;
  constexpr double bottom = 270;
  const double most = std::max(limit, std::ranges::max(points, {}, &Point::memory).memory);
  const auto [fastest, slowest] = std::ranges::minmax(points, {}, &Point::time);
  const double step = 2 * tick_step(std::max({slowest.time - fastest.time, slowest.time / 50, 1e-9}));
  const double first = std::max(0.0, std::floor(fastest.time / step - 0.25));
  const int ticks = static_cast<int>(std::ceil(slowest.time / step + 0.25) - first);
  const auto y_of = [&](double time) { return bottom - (bottom - top) * (time / step - first) / ticks; };
  Canvas canvas;
  for (int tick = 0; tick <= ticks; ++tick) {
    const double time = (first + tick) * step;
    canvas.grid_line(fmt::format("M{} {:.1f}h{}", left, y_of(time), plot_width));
    canvas.text(left - 8, y_of(time) + 4, fmt::format("{:g}", time), label_style("end"));
  }
  canvas.text(left, 14, time_axis, label_style());
  draw_scale(canvas, most, limit, top, bottom, memory_axis);
  for (const Point& point : points) {
    const double x = left + plot_width * point.memory / most;
    canvas.dot(x, y_of(point.time), point.is_warning ? warning_colour : colours.front(), point.description);
    canvas.text(x + 8, y_of(point.time) + 4, point.label, label_style());
  }
  return {canvas.figure(chart_width, bottom + 40)};
}

Markup cut_picture(const Spec& spec, const Shape& shape, const Mesh& mesh) {
  constexpr double width = 160;
  constexpr double height = 40;
  constexpr std::size_t max_boxes = 512;
  std::vector<Axis> axes = mesh.axes();
  std::erase_if(axes, [&](const Axis& axis) { return !contains(cut_axes(spec), axis.name); });
  const Mesh cutting(axes);
  Canvas canvas;
  const double drawn_height = shape.size() > 1 ? height : height / 4;
  canvas.box(0, 0, width, drawn_height, colour_of(colours.size() - 2), "whole");
  // The first dim runs down. Across runs the last that is cut, or else the last.
  std::size_t wide = shape.size() - 1;
  for (std::size_t d = 1; d < shape.size(); ++d) wide = spec.dims[d].empty() ? wide : d;
  std::size_t boxes = 0;
  for (std::int64_t rank = 0; cutting.ranks() > 1 && rank < cutting.ranks() && boxes < max_boxes; ++rank) {
    const Region region = region_of(spec, shape, cutting, rank);
    std::vector<std::string> place;
    for (const Axis& axis : axes) place.push_back(fmt::format("{} {}", axis.name, cutting.coordinate(rank, axis.name)));
    const double across = width / static_cast<double>(shape[wide]);
    const double down = drawn_height / static_cast<double>(shape.size() > 1 ? shape.front() : 1);
    for (const Range& rows : shape.size() > 1 ? region.front() : Ranges{{0, 1}}) {
      for (const Range& columns : region[wide]) {
        if (++boxes > max_boxes) break;
        canvas.box(across * static_cast<double>(columns.begin), down * static_cast<double>(rows.begin),
                   across * static_cast<double>(columns.size()), down * static_cast<double>(rows.size()),
                   colour_of(static_cast<std::size_t>(rank) % (colours.size() - 2)), join(place));
      }
    }
  }
  return {canvas.figure(width, drawn_height)};
}

}  // namespace shardwright::report
