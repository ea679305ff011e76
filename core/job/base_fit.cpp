#include "job/base_fit.hpp"

#include <fmt/format.h>

#include "base/text.hpp"
#include "model/conventions.hpp"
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
  std::vector<std::string> unread;
  for (const std::string& name : model.undescribed) {
    const auto place = block_place(name);
    const auto first = place ? model.root->find_as<Module>(place->list + ".0") : nullptr;
    if (!first || !first->is_block || ends_like_any(model.leftovers, name)) continue;
    const auto block = model.root->find_as<Module>(join_path(place->list, place->number));
    if ((block && block->is_block) || !contains(model.spare_lists, place->list)) unread.push_back(name);
  }
  if (unread.empty()) return;
  refuse_base(input, fmt::format("a model with that config has no {}", some_of(fold_numbered(unread))),
              fmt::format("{}; or --drop PATTERN, to go without them", set_the_keys));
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
  context.ask<Auditor>().require_like_base(input);
}

}  // namespace shardwright
