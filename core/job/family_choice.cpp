#include "job/family_choice.hpp"

#include <fmt/format.h>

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

Forms forms_of(const Registry& registry, const std::string& family, const Data& config) {
  Forms forms;
  if (registry.get<Family>(family).model_types().empty()) return forms;
  try {
    const auto root = registry.get<Family>(family).sketch(registry, config).root;
    for_each_node<Parameter>(*root, [&](const Parameter& parameter) { forms.insert(form_of(parameter.name)); });
  } catch (const Error&) {
    // It cannot be built from this config, so it is no candidate.
    forms.clear();
  }
  return forms;
}

}  // namespace

std::string unknown_type_advice(const Registry& registry, const Data& config, const std::vector<std::string>& stored) {
  Forms forms;
  for (const std::string& name : stored) forms.insert(form_of(name));
  std::string closest;
  double best = 0;
  std::vector<std::string> differing;
  for (const std::string& family : forms.empty() ? std::vector<std::string>{} : registry.names<Family>()) {
    const Forms own = forms_of(registry, family, config);
    std::vector<std::string> odd;
    std::ranges::set_symmetric_difference(own, forms, std::back_inserter(odd));
    const double likeness = 1 - static_cast<double>(odd.size()) / static_cast<double>(own.size() + forms.size());
    if (likeness <= best) continue;
    best = likeness;
    closest = family;
    differing = std::move(odd);
  }
  const std::string type = model_type_of(registry, config).json();
  const std::string start = fmt::format("no family describes the model type {}", type);
  if (closest.empty()) return fmt::format("{}; --family takes one of {}", start, join(registry.names<Family>()));
  const std::vector<std::string> keys = unread_keys(registry.get<Family>(closest).resolved(registry), config);
  return fmt::format(
      "{}. By its tensors' names the closest is `{}`, {}.\n"
      "  to cut it the same way: --family {}. That may compute something else{}\n"
      "  to run it: --plugin FILE.toml, with the lines `extends = \"{}\"` and `model_types = [{}]`, and what differs",
      start, closest, differing.empty() ? "which has them all" : "but for " + some_of(differing), closest,
      keys.empty() ? ", which `verify --expect FILE` shows" : ": it does not read the config's " + some_of(keys, 6),
      closest, type);
}

}  // namespace shardwright
