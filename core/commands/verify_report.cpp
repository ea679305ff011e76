#include "commands/verify_report.hpp"

#include <fmt/format.h>

#include <cmath>
#include <map>
#include <shardwright/text.hpp>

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

Data modules_data(const std::vector<ModuleComparison>& modules) {
  Data::List all;
  for (const auto& [path, comparison] : modules) {
    all.push_back({{"path", path},
                   {"ok", comparison.agrees()},
                   {"error", number_or_null(comparison.error)},
                   {"share_of_tolerance", number_or_null(comparison.severity)}});
  }
  return all;
}

const ModuleComparison* first_to_differ(const std::vector<ModuleComparison>& modules) {
  const auto found =
      std::ranges::find_if(modules, [](const ModuleComparison& one) { return !one.comparison.agrees(); });
  return found == modules.end() ? nullptr : &*found;
}

/// Decoding is judged apart, since a model may be cut rightly and still forget its history.
void add_decoding(const VerifyReport& report, Result& result) {
  const ModuleComparison* first = first_to_differ(report.decoded);
  result.data.set("decoding", {{"ok", first == nullptr},
                               {"steps", report.decoded_steps},
                               {"prompt", report.prompt_length},
                               {"first_difference", first != nullptr ? Data(first->path) : Data()},
                               {"modules", modules_data(report.decoded)}});
  result.text +=
      fmt::format("decoding {} after a prompt of {} {} one full pass\n", plural(report.decoded_steps, "token"),
                  report.prompt_length, first == nullptr ? "agrees with" : "differs from");
  if (first == nullptr) return;
  result.text += fmt::format(
      "the first module that differs is {}: {}\nIt, or the layer that it is part of, reads other tokens and does not "
      "keep "
      "what it needs of them, in a state or a cache.\n",
      first->path, difference_text(first->comparison));
  if (!result.data.has("first_difference")) result.data.set("first_difference", first->path);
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
  Data first;
  std::string verdict;
  if (const ModuleComparison* module = first_to_differ(report.modules)) {
    first = module->path;
    verdict =
        fmt::format("the first module that differs is {}: {}\n", module->path, difference_text(module->comparison));
  }
  if (first.is_null() && !report.non_finite.empty())
    first = report.non_finite.front().first.substr(0, report.non_finite.front().first.rfind('.'));
  for (std::size_t p = 0; p < std::min(problems.size(), max_problems_in_verdict); ++p) verdict += problems[p] + "\n";

  const bool ok = verdict.empty() && first_to_differ(report.decoded) == nullptr;
  // The first line is the one that people read and scripts search.
  const bool is_layout_only = ok && report.against_itself && report.reference == whole_reference({}, true);
  if (is_layout_only) {
    verdict = fmt::format(
        "{}: the layout is consistent, on inputs of shape {}; the weights were compared with nothing\n"
        "A split folder alone can only agree with itself. To check its weights too, add --against ORIGINAL.\n",
        report.subject, bracketed(report.input_shape));
  } else if (!ok && verdict.empty()) {
    verdict = fmt::format("{} is cut rightly, but decodes wrongly\n", report.subject);
  } else {
    verdict = fmt::format("{} {} {}, on inputs of shape {}\n{}", report.subject, ok ? "agrees with" : "differs from",
                          report.reference, bracketed(report.input_shape), verdict);
  }
  if (!report.not_run.empty()) {
    verdict += fmt::format("not run: {}; {}\n", some_of(report.not_run, 6),
                           report.has_compared_values ? "those tensors' values were compared instead"
                                                      : "--against ORIGINAL compares those tensors' values");
  }
  Result result{ok,
                {{"ok", ok},
                 {"first_difference", first},
                 {"against_itself", report.against_itself},
                 {"modules", modules_data(report.modules)},
                 {"not_run", report.not_run},
                 {"problems", problems}},
                error_table(report) + "\n" + verdict};
  if (report.decoded_steps > 0) add_decoding(report, result);
  return result;
}

}  // namespace shardwright
