#include "job/family_choice.hpp"

#include <fmt/format.h>

#include <optional>
#include <set>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "model/family.hpp"
#include "model/tree.hpp"
#include "model/unread_keys.hpp"

namespace shardwright {
namespace {

using Forms = std::set<std::string>;

/// Without numbers, and from the first number on: prefixes differ between uploads of one family.
std::string form_of(const std::string& name) {
  const std::string form = without_numbers(name);
  const std::size_t star = form.find('*');
  if (star != std::string::npos) return form.substr(star);
  const std::vector<std::string> words = split(form, '.');
  return words.size() < 2 ? form : words[words.size() - 2] + "." + words.back();
}

struct Candidate {
  std::string name;
  /// Of its tensors' names and the stored ones, from 0 to 1.
  double likeness = 0;
  std::vector<std::string> odd_names{};
  std::vector<std::string> unread_keys{};
  std::size_t ancestors = 0;
};

/// Nothing if the family cannot be built from this config.
std::optional<Candidate> compared(const Registry& registry, const std::string& name, const Data& config,
                                  const Forms& stored) {
  const auto& family = registry.get<Family>(name);
  if (family.model_types().empty()) return std::nullopt;
  Forms own;
  try {
    for_each_node<Parameter>(*family.sketch(registry, config, true).root,
                             [&](const Parameter& parameter) { own.insert(form_of(parameter.name)); });
  } catch (const Error&) {
    return std::nullopt;
  }
  Candidate candidate{name};
  std::ranges::set_symmetric_difference(own, stored, std::back_inserter(candidate.odd_names));
  candidate.likeness =
      1 - static_cast<double>(candidate.odd_names.size()) / static_cast<double>(own.size() + stored.size());
  return candidate.likeness > 0 ? std::optional(std::move(candidate)) : std::nullopt;
}

std::size_t ancestors_in(const Registry& registry, const Data& description) {
  const Data& parents = description["extends"];
  std::size_t ancestors = 0;
  for (const std::string& name : parents.is_text() ? std::vector{parents.as_text()} : parents.as_texts())
    ancestors +=
        1 + ancestors_in(registry, registry.get<Family>(registry.shipped_name<Family>(name)).resolved(registry));
  return ancestors;
}

/// Many families have the same names. Of those, the one that reads most of the config serves, and then the plainest.
std::optional<Candidate> closest_family(const Registry& registry, const Data& config, const Forms& stored) {
  std::vector<Candidate> best;
  for (const std::string& name : stored.empty() ? std::vector<std::string>{} : registry.names<Family>()) {
    std::optional<Candidate> candidate = compared(registry, name, config, stored);
    if (!candidate || (!best.empty() && candidate->likeness < best.front().likeness)) continue;
    if (!best.empty() && candidate->likeness > best.front().likeness) best.clear();
    best.push_back(std::move(*candidate));
  }
  if (best.empty()) return std::nullopt;
  for (Candidate& candidate : best) {
    const Data description = registry.get<Family>(candidate.name).resolved(registry);
    candidate.unread_keys = unread_keys(description, config);
    candidate.ancestors = ancestors_in(registry, description);
  }
  return std::ranges::min(best, {},
                          [](const Candidate& one) { return std::pair(one.unread_keys.size(), one.ancestors); });
}

}  // namespace

std::string unknown_type_advice(const Registry& registry, const Data& config, const std::vector<std::string>& stored) {
  Forms forms;
  for (const std::string& name : stored) forms.insert(form_of(name));
  const std::string type = model_type_of(registry, config).json();
  const std::string start = fmt::format("no family describes the model type {}", type);
  const auto file = [&](const std::string& family) {
    return fmt::format("    extends = \"{}\"\n    model_types = [{}]", family, type);
  };
  const std::optional<Candidate> closest = closest_family(registry, config, forms);
  if (!closest) {
    return fmt::format(
        "{}.\n  to treat it as a type that `plugins` lists: --family NAME\n"
        "  to describe it: --plugin FILE.toml, with these lines and then what differs (docs/families.md)\n{}",
        start, file("NAME"));
  }
  const auto& [name, likeness, odd_names, keys, ancestors] = *closest;
  return fmt::format(
      "{}. By its tensors' names the closest is `{}`, {}.\n"
      "  to cut it the same way: --family {}. That may compute something else{}\n"
      "  to run it: --plugin FILE.toml, with these lines and then what differs (docs/families.md)\n{}",
      start, name, odd_names.empty() ? "which has them all" : "but for " + some_of(odd_names), name,
      keys.empty() ? ", which `verify --expect FILE` shows" : ": it does not read the config's " + some_of(keys, 6),
      file(name));
}

}  // namespace shardwright
