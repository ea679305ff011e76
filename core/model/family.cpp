#include "model/family.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/tables.hpp>
#include <shardwright/text.hpp>

#include "base/parse.hpp"
#include "model/family_tree.hpp"
#include "model/reading.hpp"
#include "model/unread_keys.hpp"
#include "model/variables.hpp"

namespace shardwright {
namespace {

constexpr int max_ancestors = 8;

/// A shipped file means the shipped layers and ops, also in what a user's family inherits from it.
Data with_authorship(Data block, const Registry& registry, bool is_shipped) {
  if (block.has("steps")) block.set(shipped_steps_key, is_shipped);
  if (!is_shipped || !block.has("modules")) return block;
  Data modules = block["modules"];
  for (const auto& [role, entry] : block["modules"].as_table()) {
    const std::string kind = entry.text("kind");
    if (const std::string shipped = registry.shipped_name<Layer>(kind); shipped != kind)
      modules.set(role, entry).set("kind", shipped).set_origin(entry["kind"].origin());
  }
  block.set("modules", std::move(modules));
  return block;
}

}  // namespace

Family::Family(const std::filesystem::path& file) : name_(file.stem()), description_(read_toml_file(file)) {
  description_.allow_only({"extends", "model_types", "prefix", "config", "defaults", "nested_defaults", "unsupported",
                           "keep_precision", "leftovers", "leftovers_if_zero", "harmless", "inputs", "model",
                           "blocks"});
  if (!description_.has("extends")) description_.at("model").as_table();
}

std::vector<std::string> Family::model_types() const {
  return description_.has("model_types") ? description_["model_types"].as_texts() : std::vector{name_};
}

Data Family::resolved(const Registry& registry, int depth) const {
  const std::string shipped = registry.shipped_name<Family>(name_);
  const bool is_shipped = registry.is_shipped<Family>(shipped) && &registry.get<Family>(shipped) == this;
  Data own = description_;
  if (own.has("model")) own.set("model", with_authorship(own["model"], registry, is_shipped));
  Data blocks = own["blocks"];
  for (const auto& [name, block] : own["blocks"].as_table())
    blocks.set(name, with_authorship(block, registry, is_shipped));
  if (!blocks.is_null()) own.set("blocks", std::move(blocks));

  const Data& parent = description_["extends"];
  if (parent.is_null()) return overlaid(conventions_in(registry), own);
  if (depth > max_ancestors)
    throw Error(fmt::format("the family `{}` extends itself", name_), {.where = parent.origin()});
  // A user's family that has taken a shipped one's name may still extend that.
  const std::string& name = parent.as_text();
  const std::string meant = is_shipped || name == name_ ? registry.shipped_name<Family>(name) : name;
  return overlaid(registry.get<Family>(meant, parent.origin()).resolved(registry, depth + 1), own, "kind");
}

Model Family::build(const Data& config, Assembler& assembler) const {
  const Data description = resolved(assembler.registry());
  Model model = build_tree(description, config, assembler);
  // A file that only lends another family's description to a new model type has said no more than --family does.
  const bool is_alias = without(description_, {"extends", "model_types"}).as_table().empty();
  const Data type = model_type_of(assembler.registry(), config);
  if (is_alias || !type.is_text() || !contains(model_types(), type.as_text())) {
    model.foreign_type = type.json();
    model.unread_keys = unread_keys(description, config);
  }
  return model;
}

Model Family::sketch(const Registry& registry, const Data& config) const {
  Data filled = config;
  for (;;) {
    try {
      Assembler assembler(registry, {}, DType::f32);
      return build(filled, assembler);
    } catch (const MissingKey& missing) {
      if (filled.has(missing.key)) throw;
      filled.set(missing.key, 2);
    }
  }
}

Model outline(const Registry& registry, const std::string& family, const Data& config, const StoredParameters& stored) {
  if (family.empty()) return {};
  StoredParameters copies;
  for (const auto& [name, parameter] : stored) {
    auto copy = std::make_shared<Parameter>(*parameter);
    copy->name = name;
    copies.emplace_hint(copies.end(), name, std::move(copy));
  }
  Assembler assembler(registry, std::move(copies), DType::f32);
  try {
    return registry.get<Family>(family).build(language_config(registry, config), assembler);
  } catch (const Error&) {
    // Whatever needs the whole tree says what is wrong.
    return {};
  }
}

std::vector<std::string> families_for(const Registry& registry, const std::string& model_type) {
  std::vector<std::string> names = registry.all_names<Family>();
  std::erase_if(
      names, [&](const std::string& name) { return !contains(registry.get<Family>(name).model_types(), model_type); });
  const auto is_shipped = [&](const std::string& name) { return registry.is_shipped<Family>(name); };
  if (!std::ranges::all_of(names, is_shipped)) std::erase_if(names, is_shipped);
  return names;
}

}  // namespace shardwright
