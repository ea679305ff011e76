#include "report/timeline.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "pipeline/table.hpp"
#include "report/canvas.hpp"

namespace shardwright::report {
namespace {
using namespace pipeline;

constexpr std::size_t max_tasks = 200'000;
constexpr double margin = 70;
constexpr double track_width = 1040;
constexpr double page_width = 1240;
constexpr double task_row = 22;
constexpr double memory_row = 40;
constexpr std::array pass_names{"forward", "backward", "input gradient", "weight gradient"};
constexpr std::array pass_colours{"#2166ac", "#c2571a", "#b0307a", "#1b7f4b"};

class Drawing : Canvas {
 public:
  Drawing(const TaskGraph& graph, const Timeline& timeline, double limit_mb)
      : graph_(graph), timeline_(timeline), limit_mb_(limit_mb), top_mb_(std::max(limit_mb, 1e-9)) {
    for (const auto& row : timeline) {
      span_ = std::max(span_, row.back().end);
      top_mb_ = std::max(top_mb_, peak_of(row));
    }
  }

  std::string draw(std::string_view title) {
    text(margin, 26, title, R"( font-size="15" font-weight="bold")");
    y_ = 50;
    legend();
    for (std::size_t s = 0; s < timeline_.size(); ++s) tasks_of(s);
    time_axis();
    text(margin, y_,
         fmt::format("Memory: resident (dark) and activations (light). The dashed line is the limit, {}.",
                     megabytes(limit_mb_)));
    y_ += 12;
    for (std::size_t s = 0; s < timeline_.size(); ++s) memory_of(s);
    time_axis();
    return document(page_width, y_ - 16);
  }

 private:
  static double peak_of(const std::vector<TimedTask>& row) {
    return std::ranges::max(row, {}, &TimedTask::memory_mb).memory_mb;
  }

  double x_of(double time) const { return margin + track_width * time / span_; }

  void row_label(std::size_t stage, double height) {
    text(margin - 8, y_ + height / 2 + 4, fmt::format("stage {}", stage), R"( text-anchor="end")");
  }

  void legend() {
    double x = margin;
    for (std::size_t pass = 0; pass < pass_names.size(); ++pass) {
      const auto uses_it = [&](const std::vector<TimedTask>& row) {
        return std::ranges::any_of(row, [&](const TimedTask& t) { return t.task.pass == static_cast<Pass>(pass); });
      };
      if (std::ranges::none_of(timeline_, uses_it)) continue;
      box(x, y_ - 10, 12, 12, pass_colours.at(pass));
      text(x + 17, y_, pass_names.at(pass));
      x += 130;
    }
    text(x, y_,
         fmt::format("Grey is idle. Numbers are micro-batches.{}",
                     graph_.shape().chunks > 1 ? " Later chunks are paler." : ""));
    y_ += 12;
  }

  void tasks_of(std::size_t stage) {
    row_label(stage, task_row - 2);
    box(margin, y_, track_width, task_row - 2, "#ececec");
    for (const auto& [task, start, end, memory_mb] : timeline_[stage]) {
      const double width = x_of(end) - x_of(start);
      const double depth = static_cast<double>(graph_.chunk_of(task.cell)) / static_cast<double>(graph_.shape().chunks);
      box(x_of(start), y_, width - std::min(0.6, width / 8), task_row - 2,
          pass_colours.at(static_cast<std::size_t>(task.pass)), "", 1 - 0.65 * depth);
      const std::string number = std::to_string(task.micro_batch);
      if (width >= 1 + 6 * static_cast<double>(number.size()))
        text(x_of(start) + width / 2, y_ + 13.5, number, R"( font-size="9" text-anchor="middle" fill="white")");
    }
    y_ += task_row;
  }

  void memory_of(std::size_t stage) {
    const std::vector<TimedTask>& row = timeline_[stage];
    const double floor = y_ + memory_row - 6;
    const auto y_of = [&](double mb) { return floor - (memory_row - 6) * mb / top_mb_; };
    // Every activation is freed by the end, so what is left then is what stays resident.
    const double resident = y_of(row.back().memory_mb);
    std::string path = fmt::format("M{} {:.2f}", margin, resident);
    for (const TimedTask& timed : row) {
      path += fmt::format("H{:.2f}V{:.2f}", x_of(timed.task.pass == Pass::forward ? timed.start : timed.end),
                          y_of(timed.memory_mb));
    }
    const bool is_over = peak_of(row) > limit_mb_ + memory_slack_mb;
    row_label(stage, memory_row - 6);
    area(fmt::format("M{} {}V{:.2f}h{}V{}", margin, floor, resident, track_width, floor), "#5b6b7c");
    area(path, is_over ? "#e58b86" : "#9dbfdf");
    limit_line(fmt::format("M{} {:.2f}h{}", margin, y_of(limit_mb_), track_width));
    text(margin + track_width + 8, y_ + memory_row / 2, "peak " + megabytes(peak_of(row)),
         is_over ? R"( fill="#b3261e")" : "");
    y_ += memory_row;
  }

  void time_axis() {
    const double step = tick_step(span_);
    for (int tick = 0; tick * step <= span_; ++tick) {
      box(x_of(tick * step), y_, 1, 4, "black");
      text(x_of(tick * step), y_ + 16, duration(tick * step), R"( text-anchor="middle")");
    }
    text(margin + track_width + 30, y_ + 16, "time");
    y_ += 48;
  }

  const TaskGraph& graph_;
  const Timeline& timeline_;
  double limit_mb_;
  double top_mb_;
  double span_ = 1e-12;
  double y_ = 0;
};

}  // namespace

bool is_drawable(const TaskGraph& graph) { return graph.size() <= max_tasks; }

void require_drawable(const TaskGraph& graph) {
  if (is_drawable(graph)) return;
  throw Error("the step has too many tasks to draw",
              {.works = fmt::format("fewer micro-batches, for up to {} tasks", with_commas(max_tasks))});
}

std::string timeline_svg(const TaskGraph& graph, const Timeline& timeline, double limit_mb, std::string_view title) {
  require_drawable(graph);
  return Drawing(graph, timeline, limit_mb).draw(title);
}

}  // namespace shardwright::report
