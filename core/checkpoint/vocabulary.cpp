// The tensors that have a row for each token.
#include <set>
#include <shardwright/config.hpp>
#include <shardwright/text.hpp>

#include "checkpoint/alike_stacks.hpp"
#include "checkpoint/tensors.hpp"
#include "model/composition.hpp"
#include "model/family.hpp"

namespace shardwright {
namespace {

/// The model's own modules that are sized by the limit on its first input's ids, in running order. The first is the
/// table, and the last of another kind the head.
Vocabulary by_family(const Data& description, const Model& model, const StoredParameters& stored) {
  Vocabulary found;
  const Module& root = *model.root;
  const Data& size = description["inputs"][model.inputs.front().name]["vocab"];
  std::string table_kind;
  for (const std::string& role : Composition(description["model"]).roles) {
    const auto module = std::dynamic_pointer_cast<Module>(root.by_role(role));
    const Data::Table& attributes = description["model"]["modules"][role].as_table();
    const auto sized = std::ranges::find(attributes, size, &Data::Entry::second);
    if (!module || sized == attributes.end()) continue;
    if (table_kind.empty()) table_kind = module->kind;
    for (const auto& [part, declared] : module->roles) {
      const auto dim = std::ranges::find(declared.dims, sized->first);
      if (dim == declared.dims.end()) continue;
      const std::string name = join_path(root.roles.at(role).path, declared.path);
      if (stored.contains(name) && stored.at(name)->dims.size() == declared.dims.size())
        found.tensors[name] = static_cast<std::size_t>(dim - declared.dims.begin());
      if (declared.dims.size() < 2) continue;
      if (module->kind != table_kind) found.head = name;
      if (found.table.empty()) found.table = name;
    }
  }
  return found;
}

/// Of the matrices that fit the first pattern that any does, the one with the shortest name: an extra layer deep
/// inside may have one of the same ending.
std::string outermost_matrix(const Data& patterns, const StoredParameters& stored, std::int64_t least_rows) {
  std::string found;
  for (const std::string& pattern : patterns.as_texts()) {
    for (const auto& [name, parameter] : stored) {
      if (parameter->dims.size() == 2 && parameter->dims[0].size >= least_rows &&
          (found.empty() || name.size() < found.size()) && ends_like(pattern, name) && without_numbers(name) == name)
        found = name;
    }
    if (!found.empty()) break;
  }
  return found;
}

Vocabulary by_names(const Data& names, const StoredParameters& stored) {
  Vocabulary found{.table = outermost_matrix(names["tables"], stored, 1), .head = {}, .tensors = {}};
  if (found.table.empty()) return found;
  // Padding and added tokens aside, a head is as long as the table. A classifier of the same name is not.
  found.head = outermost_matrix(names["heads"], stored, stored.at(found.table)->dims[0].size / 2);
  found.tensors[found.table] = 0;
  if (!found.head.empty()) found.tensors[found.head] = 0;
  return found;
}

/// Whether the config has that number under a key that does not count or name tokens.
bool is_other_size(const Data& config, std::int64_t rows, const std::vector<std::string>& token_keys) {
  return config.is_table() && std::ranges::any_of(config.as_table(), [&](const Data::Entry& entry) {
           return (entry.second == Data(rows) && !ends_like_any(token_keys, entry.first)) ||
                  is_other_size(entry.second, rows, token_keys);
         });
}

/// Heads have many names, but outside the blocks and the towers nothing else has one number for each token.
void add_biases(const std::vector<std::string>& patterns, const std::vector<std::string>& towers, std::int64_t rows,
                const StoredParameters& stored, Vocabulary& found) {
  const auto is_tower = [&](const std::string& word) { return ends_like_any(towers, word); };
  for (const auto& [name, parameter] : stored) {
    if (ends_like_any(patterns, name) && without_numbers(name) == name && !parameter->dims.empty() &&
        parameter->dims.back().size == rows && count(parameter->shape()) == rows &&
        std::ranges::none_of(split(name, '.'), is_tower))
      found.tensors.emplace(name, parameter->dims.size() - 1);
  }
}

}  // namespace

Vocabulary vocabulary_of(const Registry& registry, const std::string& family, const StateDict& state) {
  const Data& config = state.config;
  const std::vector<AlikeStack> stacks = alike_stacks(state);
  const StoredParameters stored = parameters_of(abridged(state, stacks));
  const Data& conventions = conventions_in(registry);
  const Data& names = conventions["vocabulary"];
  Vocabulary found;
  if (const Model model = outline(registry, family, config, stored, sizes_of(stacks)); !model.inputs.empty())
    found = by_family(registry.get<Family>(family).resolved(registry), model, stored);
  if (found.tensors.empty()) found = by_names(names, stored);

  std::set<std::int64_t> rows;
  for (const auto& [name, dim] : found.tensors) rows.insert(stored.at(name)->dims[dim].size);
  for (const char* kind : {"tables", "others"}) {
    const std::vector<std::string> patterns = names[kind].as_texts();
    for (const StateDict::Tensor& one : state.tensors) {
      if (!one.is_training_state && !one.shape.empty() && rows.contains(one.shape[0]) &&
          ends_like_any(patterns, one.name))
        found.tensors.emplace(one.name, 0);
    }
  }
  if (rows.size() == 1 && !is_other_size(config, *rows.begin(), names["keys"].as_texts()))
    add_biases(names["biases"].as_texts(), conventions["towers"].as_texts(), *rows.begin(), stored, found);
  return found;
}

}  // namespace shardwright
