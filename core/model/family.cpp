#include "model/family.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/tables.hpp>
#include <shardwright/text.hpp>

#include "model/composition.hpp"
#include "model/family_tree.hpp"
#include "model/nesting.hpp"
#include "model/reading.hpp"
#include "model/unread_keys.hpp"
#include "model/variables.hpp"

namespace shardwright {
namespace {

constexpr int max_ancestors = 16;
constexpr std::int64_t max_family_bytes = 1 << 20;

/// A shipped file means the shipped layers and ops, also in what a user's family inherits from it.
Data with_authorship(Data block, const Registry& registry, bool is_shipped) {
  if (!block.is_table()) return block;
  if (block["steps"].is_list() || block.has("family")) block.set(shipped_steps_key, is_shipped);
  if (const std::string kind = block["kind"].is_text() ? block.text("kind") : ""; is_shipped && !kind.empty()) {
    const std::string origin = block["kind"].origin();
    block.set("kind", registry.shipped_name<Layer>(kind)).set_origin(origin);
  }
  if (!block["modules"].is_table()) return block;
  Data modules = block["modules"];
  for (const auto& [role, entry] : block["modules"].as_table())
    modules.set(role, with_authorship(entry, registry, is_shipped));
  block.set("modules", std::move(modules));
  return block;
}

void check_family(const Data& description) {
  description.allow_only({"extends", "model_types", "wraps", "prefix", "config", "defaults", "nested_defaults",
                          "unsupported", "keep_precision", "leftovers", "leftovers_if_zero", "harmless",
                          "telling_inputs", "assumed_inputs", "inputs", "model", "blocks", "live"});
  // A trait describes no type of model, and may be any part of a description.
  const bool is_trait = description.has("model_types") && description["model_types"].as_list().empty();
  if (!description.has("extends") && !description.has("wraps") && !is_trait) description.at("model").as_table();
}

/// Building gives parameters their dims.
StoredParameters copies_of(const StoredParameters& stored) {
  StoredParameters copies;
  for (const auto& [name, parameter] : stored) {
    auto copy = std::make_shared<Parameter>(*parameter);
    copy->name = name;
    copies.emplace_hint(copies.end(), name, std::move(copy));
  }
  return copies;
}

}  // namespace

Family::Family(const std::filesystem::path& file) : name_(file.stem()), description_(file, check_family) {}

std::vector<std::string> Family::model_types() const {
  const Data& types = description_.get()["model_types"];
  return types.is_null() && !description_.get().has("wraps") ? std::vector{name_} : types.as_texts();
}

bool Family::describes(const std::string& model_type) const {
  if (model_type != name_) {
    std::call_once(scanned_, [&] {
      const std::string text = "\n" + read_text_file(description_.file(), max_family_bytes);
      if (const std::size_t start = text.find("\nmodel_types"); start != std::string::npos)
        listed_types_ = text.substr(start, text.find(']', start) - start);
    });
    if (listed_types_.find('"' + model_type + '"') == std::string::npos) return false;
  }
  return contains(model_types(), model_type);
}

bool Family::wraps(const std::string& model_type) const {
  return contains(description_.get()["wraps"].as_texts(), model_type);
}

bool Family::is_shipped(const Registry& registry) const {
  const std::string shipped = registry.shipped_name<Family>(name_);
  return registry.is_shipped<Family>(shipped) && &registry.get<Family>(shipped) == this;
}

void Family::add_lineage(const Registry& registry, std::vector<const Family*>& lineage, int depth) const {
  if (contains(lineage, this)) return;
  const Data& parents = description_.get()["extends"];
  if (depth > max_ancestors)
    throw Error(fmt::format("the family `{}` extends itself", name_), {.where = parents.origin()});
  for (const Data& parent : parents.is_text() ? Data::List(1, parents) : parents.as_list()) {
    // A user's family that has taken a shipped one's name may still extend that.
    const std::string& name = parent.as_text();
    const std::string meant = is_shipped(registry) || name == name_ ? registry.shipped_name<Family>(name) : name;
    registry.get<Family>(meant, parent.origin()).add_lineage(registry, lineage, depth + 1);
  }
  lineage.push_back(this);
}

std::vector<std::string> Family::shipped_types(const Registry& registry) const {
  std::vector<const Family*> lineage;
  add_lineage(registry, lineage, 0);
  std::erase_if(lineage, [&](const Family* one) { return !one->is_shipped(registry) || one->model_types().empty(); });
  return lineage.empty() ? std::vector<std::string>{} : lineage.back()->model_types();
}

Data Family::resolved(const Registry& registry) const { return laid_over(conventions_in(registry), registry); }

Data Family::laid_over(Data base, const Registry& registry) const {
  std::vector<const Family*> lineage;
  add_lineage(registry, lineage, 0);
  for (const Family* family : lineage) {
    const bool shipped = family->is_shipped(registry);
    const Data& written = family->description_.get();
    Data own = written;
    if (own.has("model")) own.set("model", with_authorship(written["model"], registry, shipped));
    Data blocks = written["blocks"];
    for (const auto& [name, block] : written["blocks"].as_table())
      blocks.set(name, with_authorship(block, registry, shipped));
    if (!blocks.is_null()) own.set("blocks", std::move(blocks));
    base = overlaid(std::move(base), own, "kind");
  }
  return base;
}

Model Family::build(const Data& config, Assembler& assembler) const {
  if (const Data& types = description_.get()["wraps"]; !types.is_null()) {
    throw Error(fmt::format("the family `{}` only adds to a language model's", name_),
                {.where = types.origin(), .works = "no --family, or the language model's"});
  }
  Data own = resolved(assembler.registry());
  own.set("config", overlaid(own["config"], {{"shipped_types", shipped_types(assembler.registry())}}));
  const Data description = wrapped(std::move(own), config, assembler);
  Model model = build_tree(description, config, assembler);
  // A user's file that only lends another family's description to a new model type has said no more than --family does.
  const bool is_alias =
      !is_shipped(assembler.registry()) && without(description_.get(), {"extends", "model_types"}).as_table().empty();
  const Data type = model_type_of(assembler.registry(), config);
  if (is_alias || !type.is_text() || !contains(model_types(), type.as_text())) {
    model.foreign_type = type.json();
    model.unread_keys = unread_keys(description, config);
  }
  return model;
}

Model Family::sketch(const Registry& registry, const Data& config, const StoredParameters& stored) const {
  Data filled = config;
  for (;;) {
    try {
      Assembler assembler(registry, copies_of(stored), DType::f32);
      if (!stored.empty()) assembler.abridge();
      return build(filled, assembler);
    } catch (const MissingKey& missing) {
      if (filled.has(missing.key)) throw;
      filled.set(missing.key, 2);
    }
  }
}

Model outline(const Registry& registry, const std::string& family, const Data& config, const StoredParameters& stored,
              StackSizes alike) {
  if (family.empty()) return {};
  Assembler assembler(registry, copies_of(stored), DType::f32, std::move(alike));
  try {
    return registry.get<Family>(family).build(language_config(registry, config), assembler);
  } catch (const Error&) {
    // Whatever needs the whole tree says what is wrong.
    return {};
  }
}

const Family* wrapper_for(const Registry& registry, const std::string& model_type) {
  const std::string own = registry.shipped_name<Family>(model_type);
  const Family* found = nullptr;
  for (const std::string& name : registry.all_names<Family>()) {
    const bool is_shipped = registry.is_shipped<Family>(name);
    if ((is_shipped && name != own) || !registry.get<Family>(name).wraps(model_type)) continue;
    if (found == nullptr || !is_shipped) found = &registry.get<Family>(name);
  }
  return found;
}

std::vector<std::string> families_for(const Registry& registry, const std::string& model_type) {
  std::vector<std::string> users;
  std::vector<std::string> shipped;
  for (std::string& name : registry.all_names<Family>())
    (registry.is_shipped<Family>(name) ? shipped : users).push_back(std::move(name));
  std::erase_if(
      users, [&](const std::string& name) { return !contains(registry.get<Family>(name).model_types(), model_type); });
  if (!users.empty()) return users;
  // No two shipped ones claim one type, and most are named for theirs.
  const auto describes = [&](const std::string& name) { return registry.get<Family>(name).describes(model_type); };
  if (const std::string own = registry.shipped_name<Family>(model_type); contains(shipped, own) && describes(own))
    return {own};
  std::erase_if(shipped, std::not_fn(describes));
  return shipped;
}

}  // namespace shardwright
