#include "commands/verify_report.hpp"

#include <fmt/format.h>

#include <cmath>
#include <map>

#include "base/text.hpp"

namespace shardwright {
namespace {

constexpr std::size_t max_problems_in_verdict = 8;

/// JSON has no NaN.
Data number_or_null(double value) { return std::isfinite(value) ? Data(value) : Data(); }

/// Modules that agree, and differ only in their block's number, share a row. So do those that a NaN has reached.
std::string error_table(const VerifyReport& report) {
  struct Row {
    std::vector<std::string> paths;
    Comparison worst;
  };
  std::vector<Row> folded;
  std::map<std::string, std::size_t> numbers;
  for (const auto& [path, comparison] : report.modules) {
    const bool is_nan = std::isnan(comparison.error);
    const auto [number, is_new] = numbers.emplace(
        comparison.agrees() || is_nan ? without_numbers(path) + (is_nan ? "!" : "") : "=" + path, folded.size());
    if (is_new) folded.push_back({{}, comparison});
    Row& row = folded[number->second];
    row.paths.push_back(path);
    row.worst.error = std::max(row.worst.error, comparison.error);
    row.worst.severity = std::max(row.worst.severity, comparison.severity);
  }
  std::vector<std::vector<std::string>> rows{{"module", "largest error", "of its tolerance"}};
  for (const auto& [paths, worst] : folded) {
    rows.push_back({fold_numbered(paths).front(), std::isnan(worst.error) ? "NaN" : fmt::format("{:.1e}", worst.error),
                    worst.agrees() ? fmt::format("{:.0f}%", 100 * worst.severity) : "DIFFERS"});
  }
  return aligned(rows);
}

std::string difference_text(const Comparison& found) {
  if (std::isnan(found.error))
    return fmt::format("element {} is NaN or infinite, on rank {} or in the reference", bracketed(found.index),
                       found.rank);
  return fmt::format("on rank {}, element {} is off by {:.3g}, and the tolerance is {:.3g}", found.rank,
                     bracketed(found.index), found.severity * found.tolerance, found.tolerance);
}

}  // namespace

std::string whole_reference(const std::string& original, bool is_own_shards) {
  if (is_own_shards) return "its own shards, put together";
  return original.empty() ? "the whole model" : "the whole of " + original;
}

Result to_result(const VerifyReport& report) {
  std::vector<std::string> problems = report.problems;
  for (const auto& [tensor, rank] : report.non_finite)
    problems.push_back(fmt::format("{}: it holds a NaN or an infinity on rank {}", tensor, rank));
  Data::List modules;
  Data first;
  std::string verdict;
  for (const auto& [path, comparison] : report.modules) {
    modules.push_back({{"path", path},
                       {"ok", comparison.agrees()},
                       {"error", number_or_null(comparison.error)},
                       {"share_of_tolerance", number_or_null(comparison.severity)}});
    if (comparison.agrees() || !first.is_null()) continue;
    first = path;
    verdict = fmt::format("the first module that differs is {}: {}\n", path, difference_text(comparison));
  }
  if (first.is_null() && !report.non_finite.empty())
    first = report.non_finite.front().first.substr(0, report.non_finite.front().first.rfind('.'));
  for (std::size_t p = 0; p < std::min(problems.size(), max_problems_in_verdict); ++p) verdict += problems[p] + "\n";

  const bool ok = verdict.empty();
  // The first line is the one that people read and scripts search.
  const bool is_layout_only = ok && report.against_itself && report.reference == whole_reference({}, true);
  if (is_layout_only) {
    verdict = fmt::format(
        "{}: the layout is consistent, on inputs of shape {}; the weights were compared with nothing\n"
        "A split folder alone can only agree with itself. To check its weights too, add --against ORIGINAL.\n",
        report.subject, bracketed(report.input_shape));
  } else {
    verdict = fmt::format("{} {} {}, on inputs of shape {}\n{}", report.subject, ok ? "agrees with" : "differs from",
                          report.reference, bracketed(report.input_shape), verdict);
  }
  return {ok,
          {{"ok", ok},
           {"first_difference", first},
           {"against_itself", report.against_itself},
           {"modules", std::move(modules)},
           {"problems", problems}},
          error_table(report) + "\n" + verdict};
}

}  // namespace shardwright
