#include "formats/translation.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>

#include "base/text.hpp"
#include "formats/naming_read.hpp"

namespace shardwright {
namespace {

std::string detect_naming(const Registry& registry, const std::map<std::string, Shape>& tensors) {
  for (const std::string& name : registry.names<Naming>()) {
    if (std::ranges::any_of(registry.get<Naming>(name).telltales(),
                            [&](const std::string& one) { return tensors.contains(one); }))
      return name;
  }
  return {};
}

/// Another model's config can fit every shape and still take the heads apart wrongly.
void compare_with_arguments(const Convention& convention, std::vector<std::string>& notes) {
  const Data& config = convention.facts().config;
  Facts alone = convention.facts();
  alone.config = {};
  const Convention by_arguments = convention.with(std::move(alone));
  for (const auto& [key, source] : convention["config"].as_table()) {
    Data stored;
    try {
      if (config[key].is_number()) stored = by_arguments.compute(source);
    } catch (const Error&) {
      continue;  // The arguments do not say.
    }
    if (!stored.is_number() || stored.as_real() == config[key].as_real()) continue;
    const std::string clash =
        fmt::format("the config has {} = {}, and the stored arguments give {}", key, config[key].json(), stored.json());
    if (contains(convention["needs"].as_texts(), key)) {
      throw Error("the config is another model's",
                  {.where = config[key].origin(), .cause = clash, .works = "--base with the model that was trained"});
    }
    if (!stored.is_int()) notes.push_back(clash);
  }
}

/// Fills in the config. Returns why there can be none, or nothing.
std::string find_config(const Convention& convention, const std::function<Data()>& spare_config, Facts& facts) {
  std::string obstacle = "nothing gives the number of heads, which is never guessed";
  if (facts.arguments.is_table() && !convention["config"].is_null()) {
    try {
      facts.config = derive_config(convention);
      facts.derived = true;
      return {};
    } catch (const Error& problem) {
      obstacle = problem.what();
    }
  }
  facts.config = spare_config();
  return facts.config.is_null() ? obstacle : "";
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
              .dtype = torch_dtype_of(checkpoint.tensors)};
  for (const StoredTensor& tensor : checkpoint.tensors) facts.shapes[tensor.name] = tensor.shape;
  const bool keeps_names = chosen == Data(stored_names);
  const bool is_chosen = chosen.is_text() && !keeps_names;
  Translation result;
  result.naming = is_chosen                   ? chosen.as_text()
                  : provenance.naming.empty() ? detect_naming(registry, facts.shapes)
                                              : provenance.naming;
  if (result.naming.empty()) return result;

  Convention convention(registry, is_chosen ? chosen : Data(result.naming), facts);
  result.renames = !convention["needs"].is_null();
  const bool applies = convention.holds(convention["applies"]);
  std::string obstacle;
  if (!config.is_null() && applies) compare_with_arguments(convention, result.notes);
  if (config.is_null() && result.renames && applies) obstacle = find_config(convention, options.spare_config, facts);
  convention = convention.with(facts);
  if (const auto reasons = convention.reasons("unsupported"); !reasons.empty() && applies)
    obstacle = fmt::format("the naming `{}` does not describe {}", result.naming, join(reasons));

  try {
    place_ranks(convention, checkpoint);
  } catch (const Error& problem) {
    if (obstacle.empty()) throw;
    throw Error(
        fmt::format("cannot join the ranks of {}", checkpoint.folder.string()),
        {.cause = fmt::format("{}; {}", obstacle, problem.what()), .works = "--base MODEL, which gives the config"});
  }
  if (keeps_names) return result;
  if (!applies) obstacle = "it is of no architecture that the naming maps, unless --base says so";
  if (!obstacle.empty()) {
    if (applies && (is_chosen || !provenance.naming.empty() || !config.is_null())) result.refusal = obstacle;
    result.notes.push_back(fmt::format("the tensors keep the names and the order of `{}`: {}{}", result.naming,
                                       obstacle, applies && config.is_null() ? "; --base MODEL gives the config" : ""));
    return result;
  }
  for (const auto& tensor : facts.shapes) result.spellings.insert(tensor.first);
  for (std::string& note : apply_views(convention, checkpoint, state)) result.notes.push_back(std::move(note));
  for (std::string& note : convention.reasons("caveats")) result.notes.push_back(std::move(note));
  result.is_applied = true;
  if (facts.derived) result.derived_config = facts.config;
  return result;
}

}  // namespace shardwright
