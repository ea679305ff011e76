#include "peft_names.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

namespace shardwright::peft {
namespace {

using Words = std::vector<std::string>;

constexpr std::array factor_names{"lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B"};

bool is_factor(const std::string& word) { return contains(factor_names, word); }

bool has_factor(const StoredTensor& tensor) {
  return tensor.name.find(".lora_") != std::string::npos && std::ranges::any_of(split(tensor.name, '.'), is_factor);
}

/// All that comes before the wrapped model's own names. transformers' `add_adapter` puts nothing there.
std::string path_to_model(const Checkpoint& checkpoint) {
  std::set<std::string> paths;
  for (const StoredTensor& tensor : checkpoint.tensors) {
    const std::size_t at = ("." + tensor.name).find(fmt::format(".{}", wrapped_prefix));
    if (at != std::string::npos && has_factor(tensor)) paths.insert(tensor.name.substr(0, at + wrapped_prefix.size()));
  }
  if (paths.size() < 2) return paths.empty() ? "" : *paths.begin();
  Words outers;
  for (const std::string& path : paths) outers.push_back(path.substr(0, path.find('.')));
  throw Error(
      fmt::format("{} holds several models", checkpoint.folder.string()),
      {.works = fmt::format("--state with one of {}; or --names stored, to keep all under their names", join(outers))});
}

Role role_of(const std::string& word, const std::string& next, const std::set<std::string>& adapters) {
  if (word == "original_module") return Role::original;
  if (word == "trainable_tokens_delta") return Role::rows;
  if (word == "trainable_tokens_original") return Role::first_rows;
  if (word == "modules_to_save" && !adapters.empty()) return Role::copy;
  return word.starts_with("lora_") && (adapters.empty() || adapters.contains(next)) ? Role::update : Role::base;
}

Named named(const StoredTensor& tensor, const std::string& name, const std::set<std::string>& adapters) {
  Named found{&tensor, Role::base};
  Words words = split(name, '.');
  for (auto word = words.begin(); word != words.end(); ++word) {
    const bool is_last = word + 1 == words.end();
    found.role = role_of(*word, is_last ? "" : word[1], adapters);
    if (found.role == Role::base) continue;
    if (!found.is_adapters()) break;
    found.module = join({words.begin(), word}, ".");
    found.part = *word;
    if (adapters.empty() || is_last) break;
    found.adapter = word[1];
    // DoRA's magnitude is a module in memory, and a tensor in the file.
    words.erase(found.role == Role::copy ? word : word + 1, *word == "lora_magnitude_vector" ? words.end() : word + 2);
    break;
  }
  found.saved = fmt::format("{}{}", wrapped_prefix, join(words, "."));
  found.plain = without_wrappers(join(words, "."));
  return found;
}

}  // namespace

std::set<std::string> adapters_in(const Checkpoint& checkpoint) {
  std::set<std::string> adapters;
  for (const StoredTensor& tensor : checkpoint.tensors) {
    if (!has_factor(tensor)) continue;
    const Words words = split(tensor.name, '.');
    const auto next = std::ranges::find_if(words, is_factor) + 1;
    if (next != words.end() && (next + 1 != words.end() || (*next != "weight" && *next != "bias")))
      adapters.insert(*next);
  }
  return adapters;
}

std::vector<Named> names_in(const Checkpoint& checkpoint) {
  if (std::ranges::none_of(checkpoint.tensors, has_factor)) return {};
  const std::set<std::string> adapters = adapters_in(checkpoint);
  const std::string path = path_to_model(checkpoint);
  std::vector<Named> names;
  for (const StoredTensor& tensor : checkpoint.tensors) {
    names.push_back(tensor.name.starts_with(path) ? named(tensor, tensor.name.substr(path.size()), adapters)
                                                  : Named{&tensor, Role::outside, "", tensor.name, tensor.name});
  }
  return names;
}

std::string without_wrappers(const std::string& path) {
  Words words = split(path, '.');
  std::erase_if(words, [](const std::string& word) {
    return word == "base_layer" || word == "original_module" || word == "token_adapter";
  });
  return join(words, ".");
}

std::vector<const Named*> base_below(const std::vector<Named>& names, const std::string& module) {
  const std::string start = without_wrappers(module) + ".";
  std::vector<const Named*> below;
  for (const Named& one : names) {
    if (one.role == Role::base && one.plain.starts_with(start)) below.push_back(&one);
  }
  return below;
}

bool holds_base(const std::vector<Named>& names) {
  std::set<std::string> weights;
  for (const Named& one : names) {
    if (one.role == Role::base && !one.plain.ends_with("bias")) weights.insert(one.plain);
  }
  return std::ranges::all_of(names, [&](const Named& one) {
    if (!one.is_a()) return true;
    const std::string start = without_wrappers(one.module) + ".";
    const auto next = weights.lower_bound(start);
    return next != weights.end() && next->starts_with(start);
  });
}

}  // namespace shardwright::peft
