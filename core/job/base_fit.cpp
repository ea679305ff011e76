#include "job/base_fit.hpp"

#include <fmt/format.h>

#include "base/text.hpp"
#include "checkpoint/config_keys.hpp"
#include "checkpoint/tensors.hpp"
#include "model/conventions.hpp"
#include "model/encoder.hpp"
#include "model/tree.hpp"

namespace shardwright {
namespace {

constexpr const char* set_the_keys =
    "--set KEY=VALUE, for each key that the run changed; or its own config.json beside it";

[[noreturn]] void refuse_base(const Input& input, const std::string& cause, const std::string& works) {
  throw Error(fmt::format("the base's config does not describe {}", input.label()), {.cause = cause, .works = works});
}

/// "model.layers.3.mlp.up.weight" lies in the list "model.layers", in block "3", in its child "mlp".
struct BlockPlace {
  std::string list;
  std::string number;
  std::string child;
};

std::optional<BlockPlace> block_place(const std::string& name) {
  const std::vector<std::string> parts = split(name, '.');
  const auto number = std::ranges::find_if(parts, is_digits);
  if (number == parts.end() || number + 1 == parts.end()) return std::nullopt;
  return BlockPlace{join({parts.begin(), number}, "."), *number, number[1]};
}

void require_family_fit(const Input& input, const Model& model) {
  const Data& attributes = model.root->attributes;
  const std::vector<std::string> leftovers = attributes["leftovers"].as_texts();
  const std::vector<std::string> spare = attributes["spare_blocks"].as_texts();
  std::vector<std::string> unread;
  for (const std::string& name : model.undescribed) {
    const auto place = block_place(name);
    const auto first = place ? model.root->find_as<Module>(place->list + ".0") : nullptr;
    if (!first || !first->is_block || ends_like_any(leftovers, name)) continue;
    const auto block = model.root->find_as<Module>(join_path(place->list, place->number));
    if ((block && block->is_block) || !contains(spare, place->list)) unread.push_back(name);
  }
  if (unread.empty()) return;
  refuse_base(input, fmt::format("a model with that config has no {}", some_of(fold_numbered(unread))),
              fmt::format("{}; or --drop PATTERN, to go without them", set_the_keys));
}

/// For each list, the children of each block.
using BlockLists = std::map<std::string, std::map<std::string, std::set<std::string>>>;

BlockLists block_lists(const StoredParameters& tensors) {
  BlockLists lists;
  for (const auto& entry : tensors) {
    if (const auto place = block_place(entry.first)) lists[place->list][place->number].insert(place->child);
  }
  return lists;
}

/// Libraries name some modules otherwise in memory than in files, so only what no renaming explains is held against it.
void require_same_blocks(const Context& context, const Input& input, const StoredParameters& ours,
                         const StoredParameters& theirs) {
  const BlockLists base_lists = block_lists(theirs);
  const Data::Table keys = leaves_of(input.state().config);
  for (const auto& [list, blocks] : block_lists(ours)) {
    if (!base_lists.contains(list)) continue;
    const auto& base_blocks = base_lists.at(list);
    const Data count = blocks.size();
    const auto counts_them = [&](const Data::Entry& key) {
      return key.second == count &&
             (key.first.ends_with("layers") || key.first.ends_with("layer") || key.first.ends_with("depth")) &&
             key.first.find("nextn") == std::string::npos;
    };
    if (blocks.size() != base_blocks.size() && std::ranges::none_of(keys, counts_them))
      refuse_base(
          input,
          fmt::format("it has {} in {}, and the base {}", plural(count.as_int(), "block"), list, base_blocks.size()),
          set_the_keys);
    for (const auto& [number, children] : blocks) {
      if (!base_blocks.contains(number) || context.settings.flag("assume_complete") || context.settings.has("drop"))
        continue;
      std::vector<std::string> lost;
      std::ranges::set_difference(base_blocks.at(number), children, std::back_inserter(lost));
      if (lost.empty() || !std::ranges::includes(base_blocks.at(number), children)) continue;
      refuse_base(input, fmt::format("it has nothing of {}.{}.{}, which the base has", list, number, lost.front()),
                  "a save of the whole model, with its frozen tensors; or --assume-complete, to write what there is");
    }
  }
}

void require_same_shapes(const Input& input, const StoredParameters& ours, const StoredParameters& theirs) {
  const Vocabulary vocabulary = input.vocabulary(input.state());
  for (const auto& [name, parameter] : ours) {
    const bool is_in_block = block_place(name).has_value();
    if (const auto twin = theirs.find(name); twin == theirs.end()) {
      const std::string weight = name.substr(0, name.rfind('.') + 1) + "weight";
      if (is_in_block && name.ends_with(".bias") && theirs.contains(weight))
        refuse_base(input, fmt::format("it has {}, and the base does not", name), set_the_keys);
    } else if (twin->second->shape() != parameter->shape() && !vocabulary.tensors.contains(name) &&
               (is_in_block || name.find("embed") != std::string::npos || name.ends_with("wpe.weight"))) {
      refuse_base(input,
                  fmt::format("its {} is {}, and the base's {}", name, bracketed(parameter->shape()),
                              bracketed(twin->second->shape())),
                  set_the_keys);
    }
  }
}

}  // namespace

void require_base_fit(const Context& context, const Input& input) {
  const Translation& translation = input.translation();
  if (!input.has_base_config() || context.settings["names"] == Data(stored_names) ||
      (translation.renames && !translation.is_applied))
    return;
  if (const std::string family = input.family(); !family.empty()) {
    // It is for planning to report a tensor that is missing or misshapen.
    std::optional<Model> model;
    try {
      model = input.model(family, {});
    } catch (const Error&) {
      if (!input.checkpoint().provenance) throw;
      return;
    }
    return require_family_fit(input, *model);
  }
  const StoredParameters ours = parameters_of(input.state());
  const StoredParameters theirs = input.base_tensors();
  require_same_blocks(context, input, ours, theirs);
  // Once the user has set keys, the base's sizes are no longer the config's.
  if (!context.settings.has("set") && packed_tensor_in(context.registry, theirs).empty() &&
      packed_tensor_in(context.registry, ours).empty())
    require_same_shapes(input, ours, theirs);
}

}  // namespace shardwright
