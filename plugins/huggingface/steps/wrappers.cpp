#include "wrappers.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <set>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>
#include <utility>

namespace shardwright::huggingface {
namespace {

/// No model's author would give a module one of these names, as they do `module`.
constexpr std::array plain_wrappers{"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module",
                                    "_forward_module", "pretrained_model"};
constexpr std::string_view doubtful_wrapper = "module";
/// What PEFT puts before the names of the model that it wraps.
constexpr std::string_view adapter_prefix = "base_model.";

bool is_wrapper(const std::string& part) { return part == doubtful_wrapper || contains(plain_wrappers, part); }

bool may_have_wrapper(const std::string& name) {
  const auto is_in_name = [&](std::string_view word) { return name.find(word) != std::string::npos; };
  return is_in_name(doubtful_wrapper) || std::ranges::any_of(plain_wrappers, is_in_name);
}

using Parts = std::vector<std::string>;

/// `goes` is asked about each wrapper, with its position.
std::string unwrapped(const Parts& parts, const std::function<bool(std::size_t)>& goes) {
  Parts kept;
  for (std::size_t p = 0; p < parts.size(); ++p) {
    if (p + 1 == parts.size() || !is_wrapper(parts[p]) || !goes(p)) kept.push_back(parts[p]);
  }
  return join(kept, ".");
}

/// How many parts all the names start with.
std::size_t shared_parts(const std::vector<Parts>& names) {
  std::size_t shared = names.front().size();
  for (const Parts& name : names) {
    const auto end = std::ranges::mismatch(name, names.front()).in1;
    shared = std::min(shared, static_cast<std::size_t>(end - name.begin()));
  }
  return shared;
}

/// Gives each tensor its name in `names`, and its training state the same. Returns false, and does nothing, if two
/// meet.
bool take_names(const std::vector<std::string>& names, Checkpoint& checkpoint, TrainingState& state,
                const std::string& why) {
  if (std::set(names.begin(), names.end()).size() < names.size()) return false;
  std::map<std::string, std::string> new_names;
  for (std::size_t t = 0; t < names.size(); ++t) {
    std::string& name = checkpoint.tensors[t].name;
    if (name == names[t]) continue;
    checkpoint.account.change(name, why);
    new_names.emplace(std::exchange(name, names[t]), names[t]);
  }
  for (TrainingState::Item& item : state.items) {
    if (item.owner && new_names.contains(item.owner->parameter)) item = item.moved(new_names[item.owner->parameter]);
  }
  return true;
}

/// What the library may call the body of a model, beside its head.
std::vector<std::string> body_names(const Registry& registry, const Data& config) {
  std::vector<std::string> names = conventions_in(registry)["bodies"].as_texts();
  if (!config["model_type"].is_text()) return names;
  names.push_back(config.text("model_type"));
  std::ranges::replace(names.back(), '-', '_');
  return names;
}

/// The names that the model's library gives its tensors, starting with the embedding's. Empty if they are not known.
std::vector<std::string> expected_names(const OpenModel& model, const Checkpoint& checkpoint,
                                        const TrainingState& state) {
  const Registry& registry = model.registry();
  const Data& config = model.opened().config;
  std::vector<std::string> names = names_in_family(registry, model.likely_family(config), config);
  if (!names.empty()) return names;
  StateDict base = model.base_tensors();
  base.config = config;
  if (const std::string table = vocabulary_of(registry, {}, base).table; !table.empty()) names.push_back(table);
  std::ranges::sort(base.tensors, {}, &StateDict::Tensor::name);
  for (const StateDict::Tensor& tensor : base.tensors) names.push_back(tensor.name);
  if (!names.empty() || state.model_path != Data::List(1, "state_dict")) return names;

  // Lightning saves its own module, of which the model is one member.
  StateDict own;
  own.config = config;
  for (const StoredTensor& tensor : checkpoint.tensors)
    own.tensors.push_back({tensor.name, tensor.dtype, tensor.shape});
  const std::vector<std::string> table = split(vocabulary_of(registry, {}, own).table, '.');
  const auto is_inside = [&](const StateDict::Tensor& tensor) { return tensor.name.starts_with(table[0] + "."); };
  if (table.size() > 3 && contains(body_names(registry, config), table[1]) &&
      std::ranges::all_of(own.tensors, is_inside))
    names.push_back(join({table.begin() + 1, table.end()}, "."));
  return names;
}

}  // namespace

void strip_wrappers(const OpenModel& model, Checkpoint& checkpoint, TrainingState& state) {
  if (std::ranges::none_of(checkpoint.tensors, may_have_wrapper, &StoredTensor::name)) return;
  std::vector<Parts> all;
  std::set<std::string> seen;
  for (const StoredTensor& tensor : checkpoint.tensors) {
    for (const std::string& part : all.emplace_back(split(tensor.name, '.'))) {
      if (is_wrapper(part)) seen.insert("`" + part + ".`");
    }
  }
  if (seen.empty()) return;
  const std::vector<std::string> listed = expected_names(model, checkpoint, state);
  const std::set known(listed.begin(), listed.end());
  const bool is_trainers = checkpoint.provenance.has_value();
  std::size_t outer = all.size() > 1 || is_trainers ? shared_parts(all) : 0;
  // In a finished folder, only what wraps the whole model is surely no part of it. Beside a config, not even `module`.
  const bool has_config = std::ranges::count(checkpoint.side_files, config_name, &SideFile::name) > 0;
  const auto is_sure = [&](const std::string& part) {
    return is_wrapper(part) && (!has_config || part.starts_with('_'));
  };
  if (!is_trainers)
    outer = std::min<std::size_t>(outer, std::ranges::find_if_not(all.front(), is_sure) - all.front().begin());
  std::vector<std::string> names;
  for (const Parts& parts : all) {
    std::string bare = unwrapped(parts, [](std::size_t /*position*/) { return true; });
    names.push_back(known.contains(bare) ? std::move(bare) : unwrapped(parts, [&](std::size_t p) {
      return p < outer || (is_trainers && parts[p] != doubtful_wrapper && (p == 0 || parts[p].starts_with('_')));
    }));
  }
  if (!take_names(names, checkpoint, state, "renamed without the trainer's " + join({seen.begin(), seen.end()})))
    checkpoint.notes.emplace_back("the trainer's wrappers stay in the names, since two tensors would have the same");
  // An optimizer may know its parameters by names with other wrappers than the state dict's.
  for (TrainingState::Item& item : state.items) {
    if (item.owner || item.is_weight) continue;
    for (Data& key : item.entry.path) {
      if (key.is_text()) key = unwrapped(split(key.as_text(), '.'), [](std::size_t /*position*/) { return true; });
    }
    item.tensor.name = dotted(item.entry.path);
  }
  find_owners(checkpoint, state);
}

bool strip_outer_path(const OpenModel& model, Checkpoint& checkpoint, TrainingState& state) {
  const std::vector<std::string> bodies = body_names(model.registry(), model.opened().config);
  const std::vector<std::string> known = expected_names(model, checkpoint, state);
  if (known.empty()) return false;
  const std::string& first = known.front();
  const bool has_body = contains(bodies, split(first, '.').front());
  std::vector<std::string> outers;
  for (const StoredTensor& tensor : checkpoint.tensors) {
    if (!("." + tensor.name).ends_with("." + first)) continue;
    Parts outer = split(tensor.name.substr(0, tensor.name.size() - first.size()), '.');
    std::erase(outer, "");
    // `model` is also what most wrappers call the whole, so it is a body only if something lies beside it.
    const auto is_beside = [&](const StoredTensor& other) { return !other.name.starts_with(join(outer, ".") + "."); };
    if (!has_body && !outer.empty() && contains(bodies, outer.back()) &&
        (outer.back() != "model" || std::ranges::any_of(checkpoint.tensors, is_beside)))
      outer.pop_back();
    if (outer.empty()) return false;
    outers.push_back(join(outer, ".") + ".");
  }
  const auto is_adapters = [](const StoredTensor& tensor) {
    return std::ranges::any_of(split(tensor.name, '.'), [](const std::string& part) {
      return part == "base_layer" || part == "default" || part.starts_with("lora_");
    });
  };
  // PEFT's prefix is what shows later that these are not yet a model's tensors.
  if (outers.empty() ||
      (outers.front().starts_with(adapter_prefix) && std::ranges::any_of(checkpoint.tensors, is_adapters)))
    return false;
  if (outers.size() > 1) {
    for (std::string& outer : outers) outer = join_path(dotted(state.model_path), outer.substr(0, outer.size() - 1));
    throw Error(fmt::format("{} holds several models", checkpoint.folder.string()),
                {.works = fmt::format("--state with one of {}; or --names stored, to keep all under their names",
                                      join(outers))});
  }
  std::vector<std::string> names;
  for (const StoredTensor& tensor : checkpoint.tensors)
    names.push_back(tensor.name.substr(tensor.name.starts_with(outers.front()) ? outers.front().size() : 0));
  return take_names(names, checkpoint, state,
                    fmt::format("renamed without `{}`, as its library loads it", outers.front()));
}

}  // namespace shardwright::huggingface
