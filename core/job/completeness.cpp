#include "job/completeness.hpp"

#include <fmt/format.h>

#include "base/text.hpp"
#include "job/base_fit.hpp"

namespace shardwright {
namespace {

bool has_trainers_names(const Context& context, const Input& input) {
  const Translation& translation = input.translation();
  return context.settings["names"] == Data(stored_names) || (translation.renames && !translation.is_applied);
}

void require_fit(const Input& input, const std::string& family) {
  try {
    input.model(family, {});
  } catch (const Error& problem) {
    Explanation explanation = problem.explanation();
    const bool has_doubt = !input.checkpoint().provenance->doubt.empty();
    explanation.works +=
        fmt::format("\n  if no rank's file is missing, --names stored{} writes the tensors as they are",
                    has_doubt ? " --assume-complete" : "");
    throw Error(problem.headline(), explanation);
  }
}

}  // namespace

void require_convertible(const Input& input) {
  const Translation& translation = input.translation();
  if (translation.refusal.empty()) return;
  throw Error(fmt::format("cannot convert {}", input.label()),
              {.cause = translation.refusal, .works = translation.remedy});
}

void require_complete(const Context& context, const Input& input) {
  require_base_fit(context, input);
  const auto& provenance = input.checkpoint().provenance;
  if (!provenance || provenance->doubt.empty() || context.settings.flag("assume_complete")) return;
  if (!input.state().config.is_null() && !has_trainers_names(context, input)) {
    if (const std::string family = input.family(); !family.empty()) return require_fit(input, family);
    if (context.ask<Auditor>().is_complete(input)) return;
  }
  throw Error(fmt::format("nothing shows that {} is complete", input.label()),
              {.cause = provenance->doubt,
               .works = input.state().config.is_null() && !has_trainers_names(context, input)
                            ? "--base MODEL, whose config gives the sizes; or --assume-complete, if no file is missing"
                            : "--assume-complete, if no file is missing"});
}

void require_whole_model(const Context& context, const Input& input) {
  const Checkpoint& checkpoint = input.checkpoint();
  const bool has_ranks =
      std::ranges::any_of(checkpoint.files, [](const StoredFile& file) { return file.rank.has_value(); });
  if (!checkpoint.provenance || has_trainers_names(context, input) || (!has_ranks && !context.settings.has("base")))
    return;
  if (const std::string family = input.family(); !family.empty()) require_fit(input, family);
}

}  // namespace shardwright
