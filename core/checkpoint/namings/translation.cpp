#include "checkpoint/namings/translation.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/files.hpp>
#include <shardwright/text.hpp>

#include "checkpoint/namings/amendments.hpp"
#include "checkpoint/namings/arguments.hpp"
#include "checkpoint/namings/naming_read.hpp"
#include "checkpoint/namings/row_shapes.hpp"

namespace shardwright {
namespace {

constexpr const char* stored_remedy = "--names stored, which keeps the trainer's tensors";

std::string detect_naming(const Registry& registry, const std::map<std::string, Shape>& tensors) {
  for (const std::string& name : registry.names<Naming>()) {
    if (std::ranges::any_of(registry.get<Naming>(name).telltales(),
                            [&](const std::string& one) { return tensors.contains(one); }))
      return name;
  }
  return {};
}

/// Fills in the config. Returns why there can be none, if so.
Explanation find_config(const Convention& convention, const TranslationOptions& options, Facts& facts) {
  std::string obstacle = "nothing gives the number of heads, which is never guessed";
  if (facts.arguments.is_table() && !convention["config"].is_null()) {
    try {
      facts.config = derive_config(convention, {options.overrides, options.allowed_keys});
      facts.derived = true;
      return {};
    } catch (const Error& problem) {
      obstacle = problem.what();
    }
  }
  if (options.spare_config) facts.config = options.spare_config();
  if (!facts.config.is_null()) return {};
  return {.cause = obstacle, .works = fmt::format("--base MODEL, which gives the config; or {}", stored_remedy)};
}

/// Makes the config that of the trained model. Returns why it cannot be, if so.
Explanation judge_arguments(const Convention& convention, const TranslationOptions& options, Facts& facts,
                            Account& account) {
  try {
    Account found;
    facts.config = reconcile(convention, {options.overrides, options.allowed_keys}, found);
    list_unknown_arguments(convention, found);
    account.add(found);
    return {};
  } catch (const Error& problem) {
    const Explanation& given = problem.explanation();
    return {.cause = given.cause.empty() ? problem.headline() : problem.headline() + ": " + given.cause,
            .works = given.works.empty() ? stored_remedy : given.works};
  }
}

/// Gives `facts` the config by which to read the tensors. Returns why they cannot be translated, if so.
Explanation settle_config(const Convention& convention, const TranslationOptions& options, Facts& facts,
                          Account& account) {
  Explanation obstacle;
  if (!facts.config.is_null()) {
    require_same_sizes(convention);
  } else if (!convention["needs"].is_null()) {
    obstacle = find_config(convention, options, facts);
  }
  const Convention configured = convention.with(facts);
  if (const auto reasons = configured.reasons("unsupported"); !reasons.empty()) {
    return {.cause = fmt::format("the naming `{}` does not describe {}", convention.name(), join(reasons)),
            .works = stored_remedy};
  }
  if (facts.config.is_null() || options.chosen == Data(stored_names)) return obstacle;
  return judge_arguments(configured, options, facts, account);
}

void join_ranks(const Convention& convention, const Explanation& obstacle, Checkpoint& checkpoint) {
  try {
    place_ranks(convention, checkpoint);
  } catch (const Error& problem) {
    if (obstacle.cause.empty()) throw;
    throw Error(fmt::format("cannot join the ranks of {}", checkpoint.folder.string()),
                {.cause = fmt::format("{}; {}", obstacle.cause, problem.what()),
                 .works = "--base MODEL, which gives the config"});
  }
}

/// The record describes the stored tensors, and so goes no further than they do.
Data take_given(Checkpoint& checkpoint) {
  if (!checkpoint.metadata.has(given_key)) return {};
  Data given = parse_json(checkpoint.metadata.text(given_key),
                          fmt::format("{} in the metadata of {}", given_key, checkpoint.folder.string()));
  Data::Table rest = checkpoint.metadata.as_table();
  std::erase_if(rest, [](const Data::Entry& entry) { return entry.first == given_key; });
  checkpoint.metadata = std::move(rest);
  return given;
}

void apply_naming(const Convention& convention, const Data& given, Checkpoint& checkpoint, TrainingState& state,
                  Translation& result) {
  if (!state.items.empty()) result.spellings = {convention.facts().names.begin(), convention.facts().names.end()};
  Viewed viewed = apply_views(convention, given, checkpoint, state);
  if (!viewed.recovery.recast.empty() || !viewed.recovery.implied.empty()) {
    result.recover = [recovery = std::make_shared<Recovery>(std::move(viewed.recovery))](StateDict& opened) {
      recovery->apply(opened);
    };
  }
  shape_rows(convention, checkpoint);
  result.padded = std::move(viewed.padded);
  result.knows_tokens = convention.holds("knows_tokens");
  result.padding_unit = convention.compute("padding_unit ?? 0").as_count(0);
  if (!viewed.unknown.empty() && result.renames) {
    result.notes.push_back(fmt::format("the naming `{}` does not know {}, so kept as stored: {}", convention.name(),
                                       plural(std::ssize(viewed.unknown), "tensor"),
                                       some_of(fold_numbered(viewed.unknown), 6)));
  }
  for (std::string& note : convention.reasons("caveats")) result.notes.push_back(std::move(note));
  result.is_applied = true;
}

}  // namespace

Translation translate(const Registry& registry, const TranslationOptions& options, Checkpoint& checkpoint,
                      TrainingState& state) {
  const Data& chosen = options.chosen;
  const Data& config = options.own_config.is_null() ? options.base_config : options.own_config;
  const Provenance provenance = checkpoint.provenance.value_or(Provenance());
  Facts facts{.config = config,
              .arguments = provenance.arguments,
              .mesh = provenance.unplaced.value_or(Mesh()),
              .dtype = torch_dtype_of(checkpoint.tensors),
              .own = !options.own_config.is_null()};
  for (const StoredTensor& tensor : checkpoint.tensors) {
    facts.shapes.edit()[tensor.name] = tensor.shape;
    facts.names.push_back(tensor.name);
  }
  const bool keeps_names = chosen == Data(stored_names);
  const bool is_chosen = chosen.is_text() && !keeps_names;
  Translation result;
  result.naming = is_chosen ? chosen.as_text() : provenance.naming;
  const bool is_called_for = !result.naming.empty() || !config.is_null();
  if (result.naming.empty()) result.naming = detect_naming(registry, facts.shapes);
  if (result.naming.empty()) return result;

  Convention convention(registry, is_chosen ? chosen : Data(result.naming), facts);
  result.renames = !convention["needs"].is_null();
  const bool applies = convention.holds(convention["applies"]);
  Explanation obstacle = applies ? settle_config(convention, options, facts, checkpoint.account) : Explanation();
  convention = convention.with(facts);
  join_ranks(convention, obstacle, checkpoint);
  if (keeps_names) return result;

  if (!applies) obstacle.cause = "it is of no architecture that the naming maps, unless --base says so";
  if (!obstacle.cause.empty()) {
    if (applies && is_called_for) {
      result.refusal = obstacle.cause;
      result.remedy = obstacle.works;
    }
    result.notes.push_back(fmt::format("the tensors keep the names and the order of `{}`: {}{}", result.naming,
                                       obstacle.cause,
                                       applies && facts.config.is_null() ? "; --base MODEL gives the config" : ""));
    return result;
  }
  const Data given = take_given(checkpoint);
  apply_naming(convention, given, checkpoint, state, result);
  facts.config = unamended(std::move(facts.config), given["amended"]);
  result.is_derived = facts.derived;
  if (facts.derived || (!config.is_null() && facts.config != config)) result.derived_config = facts.config;
  return result;
}

}  // namespace shardwright
