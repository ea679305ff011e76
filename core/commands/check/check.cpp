// check: one checkpoint's integrity, and all that it holds against another's.
#include <fmt/format.h>

#include "base/account_text.hpp"
#include "checkpoint/side_files.hpp"
#include "commands/check/values.hpp"
#include "commands/commands.hpp"

namespace shardwright {
namespace {

constexpr std::size_t max_problems_shown = 30;

using Problems = std::vector<std::string>;

void check_files(const Context& context, const Input& input, Problems& problems) {
  const Checkpoint& checkpoint = input.checkpoint();
  if (const std::string missing = input.absence(); !missing.empty()) {
    problems.push_back(fmt::format("{}: {}", input.label(), missing));
  } else if (checkpoint.tensors.empty()) {
    input.require_weights();
  } else {
    try {
      if (!context.settings.has("against")) input.config();
      context.ask<Auditor>().require_values(input);
      // Tensors that are lost from one side show in the comparison.
      context.settings.has("against") ? context.ask<Auditor>().require_base_fit(input)
                                      : context.ask<Auditor>().require_complete(input);
    } catch (const Error& problem) {
      const Explanation& more = problem.explanation();
      problems.push_back(problem.headline() + (more.cause.empty() ? "" : ": " + more.cause) +
                         (more.works.empty() ? "" : "; works: " + more.works));
    }
  }
  // With two checkpoints, what cannot be carried shows as missing from the other.
  for (const Account::Objection& objection : input.opened().account.objections) {
    if (!context.settings.has("against") && !input.is_dropped(objection.name))
      context.work.note(fmt::format("a conversion would stop at {}: {}", objection.name, objection.why));
  }
  for (const SideFile& side : checkpoint.side_files) {
    if (!side.checksum) continue;
    std::string problem =
        exists(path_of(checkpoint, side))
            ? side_file_problem(checkpoint, side, stream_side_file(checkpoint, side, [](auto, auto) {}))
            : fmt::format("{} is missing", path_of(checkpoint, side).string());
    if (!problem.empty()) problems.push_back(std::move(problem));
  }
}

void add_damage(const Context& context, const Input& input, Problems& problems) {
  for (const auto& source : input.sources()) {
    for (std::string& problem : source->problems()) problems.push_back(std::move(problem));
  }
  if (context.settings.flag("weights_only") || context.settings.has("against")) return;
  for (std::string& problem : input.open()->verifier.audit_rest(context.work)) problems.push_back(std::move(problem));
}

std::string verdict(const Input& input, const Input* other, const Problems& problems, const Findings& findings,
                    const std::string& size) {
  if (!problems.empty()) {
    std::string text = fmt::format("{}: {}{}\n", input.label(), plural(std::ssize(problems), "problem"),
                                   other != nullptr ? " against " + other->label() : "");
    for (std::size_t p = 0; p < std::min(problems.size(), max_problems_shown); ++p)
      text += "  " + one_line(problems[p]) + "\n";
    if (problems.size() > max_problems_shown)
      text += fmt::format("  and {} more, which --json lists\n", problems.size() - max_problems_shown);
    return text;
  }
  if (other == nullptr) {
    return fmt::format("{} is {}: {}\n", input.label(),
                       has_checksums(input.checkpoint()) ? "intact" : "complete (its format has no checksums)", size);
  }
  std::string text = fmt::format("{} equals {}: {}\n", input.label(), other->label(), size);
  for (const std::string& line : account_lines(findings.accepted)) text += "  but for " + line + "\n";
  return text;
}

}  // namespace

Result check_command(const Context& context) {
  const ReadOptions options{.throw_on_damage = false, .defers_checksums = true};
  const Input input(context, "model", options);
  const auto other = context.settings.has("against") ? std::make_unique<Input>(context, "against", options) : nullptr;
  Findings findings;
  check_files(context, input, findings.problems);
  if (other) check_files(context, *other, findings.problems);

  // With a rank missing, every tensor would only repeat that news.
  const bool is_readable = input.checkpoint().absent.empty() && (!other || other->checkpoint().absent.empty());
  std::vector<Pair> pairs = pair_tensors(context, input, is_readable ? other.get() : nullptr, findings);
  std::int64_t bytes = 0;
  for (const Pair& pair : pairs) bytes += bytes_of(pair.ours.dtype, count(pair.ours.shape));
  if (is_readable) {
    compare_values(pairs, context.work);
    if (other) context.ask<Auditor>().compare(input, *other, true, findings);
    input.require_unchanged();
    add_damage(context, input, findings.problems);
    if (other) add_damage(context, *other, findings.problems);
  }
  Problems explained = findings.problems;
  Data::List differences = add_differences(pairs, context, findings, explained);
  for (const Pair& pair : pairs) {
    if (pair.difference.zero_signs > 0) findings.accepted.push_back({pair.ours.name, "zeros have another sign"});
  }
  const std::string size = fmt::format("{}, {}", plural(std::ssize(pairs), "tensor"), human_bytes(bytes));
  return {findings.problems.empty(),
          {{"ok", findings.problems.empty()},
           {"tensor_count", pairs.size()},
           {"bytes", bytes},
           {"problems", findings.problems},
           {"differences", std::move(differences)},
           {"accepted", to_data(findings.accepted)}},
          verdict(input, other.get(), explained, findings, size)};
}

}  // namespace shardwright
