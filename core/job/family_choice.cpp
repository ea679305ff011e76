#include "job/family_choice.hpp"

#include <fmt/format.h>

#include <optional>
#include <set>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>
#include <span>
#include <tuple>
#include <utility>

#include "model/conventions.hpp"
#include "model/family.hpp"
#include "model/tree.hpp"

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

/// Whether it lies in none but the blocks that a sketch has, and in one of the first members of any stack.
bool is_sampled(const std::string& name) {
  char last = '7';
  for (const std::string& word : split(name, '.')) {
    if (!is_digits(word)) continue;
    if (word.size() > 1 || word.front() > std::exchange(last, '1')) return false;
  }
  return true;
}

/// The tensors to compare. Towers and prediction layers are left out, since they say nothing of the language model.
StoredParameters sample_of(const Registry& registry, const StoredParameters& stored) {
  const Data& conventions = conventions_in(registry);
  std::vector<std::string> others = conventions["towers"].as_texts();
  for (const char* names : {"paths", "marks"})
    std::ranges::copy(conventions["prediction"][names].as_texts(), std::back_inserter(others));
  StoredParameters sample;
  std::ranges::copy_if(stored, std::inserter(sample, sample.end()),
                       [](const auto& entry) { return is_sampled(entry.first); });
  StoredParameters language = sample;
  std::erase_if(language, [&](const auto& entry) {
    return std::ranges::any_of(split(entry.first, '.'),
                               [&](const std::string& word) { return ends_like_any(others, word); });
  });
  // An image encoder on its own has a tower's names.
  const auto is_in_block = [](const auto& entry) { return form_of(entry.first).starts_with('*'); };
  return std::ranges::any_of(language, is_in_block) ? language : sample;
}

/// In small letters and digits, as both `qwen3_moe` and `Qwen3MoeModel` begin.
std::string squeezed(std::string_view name) {
  std::string letters;
  for (const unsigned char c : name) {
    if (std::isalnum(c) != 0) letters += static_cast<char>(std::tolower(c));
  }
  return letters;
}

/// For how many letters one of the model's `titles` begins as one of `types`, if that is at least its first word.
std::int64_t shared_letters(const std::vector<std::string>& types, const std::vector<std::string>& titles) {
  std::int64_t most = 0;
  for (const std::string& type : types) {
    const std::string whole = squeezed(type);
    for (const std::string& title : titles) {
      if (title.starts_with(squeezed(split(type, '_').front())))
        most = std::max<std::int64_t>(most, std::ranges::mismatch(whole, title).in1 - whole.begin());
    }
  }
  return most;
}

struct Candidate {
  std::string name;
  /// Of its tensors' names and the stored ones, from 0 to 1.
  double likeness = 0;
  std::vector<std::string> odd_names{};
  /// The tensors that have another shape, and the features that it would refuse.
  std::size_t obstacles = 0;
  std::vector<std::string> unread_keys{};
  std::int64_t shared_letters = 0;
  std::size_t ancestors = 0;

  /// The least is best.
  auto misfit() const { return std::tuple(-likeness, obstacles, unread_keys.size(), -shared_letters); }
};

/// Nothing if the family cannot be built from this config.
std::optional<Candidate> compared(const Registry& registry, const std::string& name, const Data& config,
                                  const StoredParameters& sample, const std::vector<std::string>& heads) {
  const auto& family = registry.get<Family>(name);
  if (family.model_types().empty()) return std::nullopt;
  Model model;
  try {
    model = family.sketch(registry, config, sample);
  } catch (const Error&) {
    return std::nullopt;
  }
  Candidate candidate{.name = name, .obstacles = model.unsupported.size(), .unread_keys = model.unread_keys};
  Forms own;
  for_each_node<Parameter>(*model.root, [&](const Parameter& parameter) {
    const auto found = sample.find(parameter.name);
    // Whether a family ties its head by default says nothing of what it computes.
    if (found != sample.end() || !ends_like_any(heads, parameter.name)) own.insert(form_of(parameter.name));
    if (found != sample.end() && found->second->shape() != parameter.shape()) ++candidate.obstacles;
  });
  Forms stored;
  for (const auto& entry : sample) {
    const std::string form = form_of(entry.first);
    if (own.contains(form) || !ends_like_any(model.leftovers, entry.first)) stored.insert(form);
  }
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

/// Many families have the same tensors. Of those, the ones that read most of the config serve, and then those that the
/// model's type or class is named after. The plainest comes first.
std::vector<Candidate> closest_families(const Registry& registry, const Data& config, const StoredParameters& sample) {
  std::vector<std::string> titles;
  for (const Data& title : {model_type_of(registry, config), Reading(registry, {}, config).value("task", true)}) {
    if (title.is_text()) titles.push_back(squeezed(title.as_text()));
  }
  const std::vector<std::string> heads = conventions_in(registry)["vocabulary"]["heads"].as_texts();
  std::vector<Candidate> best;
  for (const std::string& name : sample.empty() ? std::vector<std::string>{} : registry.names<Family>()) {
    std::optional<Candidate> candidate = compared(registry, name, config, sample, heads);
    if (!candidate) continue;
    candidate->shared_letters = shared_letters(registry.get<Family>(name).model_types(), titles);
    if (!best.empty() && candidate->misfit() > best.front().misfit()) continue;
    if (!best.empty() && candidate->misfit() < best.front().misfit()) best.clear();
    best.push_back(std::move(*candidate));
  }
  for (Candidate& candidate : best)
    candidate.ancestors = ancestors_in(registry, registry.get<Family>(candidate.name).resolved(registry));
  std::ranges::stable_sort(best, {}, &Candidate::ancestors);
  return best;
}

}  // namespace

std::string unknown_type_advice(const Registry& registry, const Data& config, const StoredParameters& stored) {
  const std::string type = model_type_of(registry, config).json();
  const std::string start = fmt::format("no family describes the model type {}", type);
  const auto file = [&](const std::string& family) {
    return fmt::format("    extends = \"{}\"\n    model_types = [{}]", family, type);
  };
  const std::vector<Candidate> closest = closest_families(registry, config, sample_of(registry, stored));
  if (closest.empty()) {
    return fmt::format(
        "{}.\n  to treat it as a type that `plugins` lists: --family NAME\n"
        "  to describe it: --plugin FILE.toml, with these lines and then what differs (docs/families.md)\n{}",
        start, file("NAME"));
  }
  const std::string& name = closest.front().name;
  const std::vector<std::string>& odd_names = closest.front().odd_names;
  const std::vector<std::string>& keys = closest.front().unread_keys;
  std::vector<std::string> rivals;
  for (const Candidate& other : std::span(closest).subspan(1)) rivals.push_back(other.name);
  return fmt::format(
      "{}. By its tensors' names the closest is `{}`, {}.{}\n"
      "  to cut it the same way: --family {}. That may compute something else{}\n"
      "  to run it: --plugin FILE.toml, with these lines and then what differs (docs/families.md)\n{}",
      start, name, odd_names.empty() ? "which has them all" : "but for " + some_of(odd_names),
      rivals.empty() ? "" : fmt::format(" As close: {}.", some_of(rivals)), name,
      keys.empty() ? ", which `verify --expect FILE` shows" : ": it does not read the config's " + some_of(keys, 6),
      file(name));
}

}  // namespace shardwright
