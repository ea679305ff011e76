// plugins --test: every registered rule and mode, on small random sizes and meshes, against the whole computation.
#include <fmt/format.h>

#include <shardwright/text.hpp>
#include <shardwright/work.hpp>

#include "commands/commands.hpp"
#include "execute/layer_trial.hpp"
#include "registry/blame.hpp"

namespace shardwright {
namespace {

constexpr std::uint32_t cases_for_an_op = 200;
constexpr std::uint32_t cases_for_a_mode = 40;

struct Subject {
  std::string name;
  std::uint32_t cases;
  std::function<Trial(std::uint32_t seed)> attempt;
  std::int64_t cut = 0;
  std::int64_t failed = 0;
  Trial smallest{};
};

std::vector<Subject> subjects_of(const Registry& registry) {
  std::vector<Subject> subjects;
  for (const std::string& name : registry.names<Op>()) {
    const auto attempt = [&op = registry.get<Op>(name)](std::uint32_t seed) {
      return try_op(op, static_cast<Direction>(seed % 3), seed);
    };
    subjects.push_back({credit<Op>(registry, name), 3 * cases_for_an_op, attempt});
  }
  for (const std::string& kind : registry.names<Layer>()) {
    for (const std::string& pattern : registry.patterns(kind).patterns()) {
      for (const std::string& mode : registry.patterns(kind).modes(pattern)) {
        const auto attempt = [=, &registry](std::uint32_t seed) {
          return try_mode(registry, kind, pattern, mode, seed);
        };
        subjects.push_back(
            {fmt::format("{} {} of {}", pattern, mode, credit<Layer>(registry, kind)), cases_for_a_mode, attempt});
      }
    }
  }
  return subjects;
}

}  // namespace

Result test_plugins(const Context& context) {
  std::vector<Subject> subjects = subjects_of(context.registry);
  parallel_for(subjects.size(), context.work.threads(), [&](std::size_t s, std::size_t /*thread*/) {
    Subject& subject = subjects[s];
    for (std::uint32_t seed = 0; seed < subject.cases; ++seed) {
      Trial trial = subject.attempt(seed);
      subject.cut += trial.was_cut ? 1 : 0;
      if (!trial.failure.empty() && (subject.failed++ == 0 || trial.size < subject.smallest.size))
        subject.smallest = std::move(trial);
    }
    context.work.advance(0);
  });

  std::vector<std::vector<std::string>> rows;
  std::string failures;
  Data::List tests;
  std::int64_t failed = 0;
  for (const Subject& subject : subjects) {
    rows.push_back({subject.failed == 0 ? "ok" : "FAILED", subject.name,
                    fmt::format("{} cases, {} of them cut", subject.cases, subject.cut)});
    tests.push_back({{"name", subject.name},
                     {"cases", subject.cases},
                     {"cut", subject.cut},
                     {"failed", subject.failed},
                     {"smallest_failure", subject.failed == 0 ? Data() : Data(subject.smallest.failure)}});
    if (subject.failed == 0) continue;
    ++failed;
    failures += fmt::format("\n{} fails {}. The smallest:\n  {}\n", subject.name, plural(subject.failed, "case"),
                            subject.smallest.failure);
  }
  return {failed == 0,
          {{"ok", failed == 0}, {"tests", std::move(tests)}},
          fmt::format("{}{}\n{} passed, {} failed\n", aligned(rows), failures, std::ssize(subjects) - failed, failed)};
}

}  // namespace shardwright
