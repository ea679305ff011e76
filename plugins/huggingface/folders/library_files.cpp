#include "library_files.hpp"

#include <fmt/format.h>

#include <set>
#include <shardwright/error.hpp>
#include <shardwright/files.hpp>
#include <shardwright/text.hpp>

#include "file_names.hpp"
#include "references.hpp"
#include "run_names.hpp"

namespace shardwright::huggingface {
namespace fs = std::filesystem;
namespace {

constexpr std::string_view single_ending = ".safetensors";
constexpr std::string_view index_ending = ".safetensors.index.json";
/// transformers reads the file that this key of the config names, and no other.
constexpr const char* chosen_weights_key = "transformers_weights";

struct NamedWeights {
  std::string file;
  WeightsName name;
};

std::vector<NamedWeights> safetensors_among(const std::vector<Location>& paths) {
  std::vector<NamedWeights> found;
  for (const Location& path : paths) {
    const std::string file = path.filename();
    // macOS leaves a ._ file beside each one that it copies.
    if (const auto name = weights_name(file); name && name->ending == "safetensors" && !file.starts_with('.'))
      found.push_back({file, *name});
  }
  return found;
}

/// Without an index, only the files' own numbering can show that one is missing. Some writers count from 0.
std::vector<std::string> whole_set(const Location& folder, const NamedWeights& shard) {
  const auto is_there = [&](std::int64_t number) { return lexists(folder / sibling_shard(shard.file, number)); };
  const std::int64_t count = shard.name.shards;
  const std::int64_t first = is_there(0) ? 0 : 1;
  const std::int64_t last = first == 0 && !is_there(count) ? count - 1 : count;
  std::vector<std::string> files;
  for (std::int64_t number = first; number <= last; ++number) files.push_back(sibling_shard(shard.file, number));
  return files;
}

bool lists_file(const Location& index_path, const std::string& file) {
  const Data index = config_if_readable(index_path);
  return index.is_table() && index["weight_map"].is_table() &&
         std::ranges::any_of(index["weight_map"].as_table(),
                             [&](const Data::Entry& entry) { return entry.second == Data(file); });
}

std::vector<std::string> files_of_save(const Location& folder, const std::vector<NamedWeights>& all,
                                       const NamedWeights& first) {
  if (first.name.is_index) return {first.file};
  for (const auto& [file, name] : all) {
    // As in transformers, one file wins over an index. But an index may list that file with others.
    if (name.is_index && name.goes_with(first.name) && lists_file(folder / file, first.file)) return {file};
    if (first.name.shards > 0 && name.shards > 0 && name.shards != first.name.shards &&
        name.preference() == first.name.preference()) {
      throw Error(fmt::format("{} holds the files of two saves, and no index", folder.string()),
                  {.cause = fmt::format("it has {} and {}", first.file, file), .works = "move one save's files away"});
    }
  }
  return first.name.shards > 0 ? whole_set(folder, first) : std::vector{first.file};
}

/// Files with names of their writer's own are the parts of one model, less the variants in another precision.
std::vector<std::string> all_parts(const Location& folder, const std::vector<NamedWeights>& all) {
  std::vector<std::string> files;
  std::set<std::string> listed;
  for (const NamedWeights& one : all) {
    const bool is_variant = !one.name.precision.empty() && std::ranges::any_of(all, [&](const NamedWeights& other) {
      return other.name.stem == one.name.stem && other.name.precision != one.name.precision &&
             other.name.preference() < one.name.preference();
    });
    if (one.name.is_index || is_variant || listed.contains(one.file) || is_trainer_state(folder / one.file)) continue;
    for (const std::string& file : one.name.shards > 0 ? whole_set(folder, one) : std::vector{one.file}) {
      if (listed.insert(file).second) files.push_back(file);
    }
  }
  return files;
}

std::string chosen_weights(const Data& config) {
  const bool has_key = config.is_table() && config[chosen_weights_key].is_text();
  const std::string name = has_key ? config.text(chosen_weights_key) : "";
  return name.ends_with(single_ending) || name.ends_with(index_ending) ? name : "";
}

}  // namespace

Data side_config(const Checkpoint& checkpoint, std::string_view name) {
  const auto side = std::ranges::find(checkpoint.side_files, name, &SideFile::name);
  if (side == checkpoint.side_files.end()) return {};
  return side->literal.empty() ? config_if_readable(path_of(checkpoint, *side)) : parse_json(side->literal, side->name);
}

std::string component_to_fill(const Checkpoint& checkpoint) {
  const std::string component = main_component([&](std::string_view name) { return side_config(checkpoint, name); });
  std::vector<Location> files;
  for (const SideFile& side : checkpoint.side_files) {
    if (!component.empty() && fs::path(side.name).parent_path() == component) files.emplace_back(side.name);
  }
  return files.empty() || preferred_among(files) ? "" : component + "/";
}

std::optional<WeightsName> preferred_among(const std::vector<Location>& files) {
  std::optional<WeightsName> best;
  for (const Location& path : files) {
    const auto name = weights_name(path.filename().native());
    if (name && name->role() != WeightsName::Role::none && (!best || name->preference() < best->preference()))
      best = name;
  }
  return best;
}

bool is_loaded_first(std::string_view name) {
  return name_fits(name, {"model.safetensors", "model.safetensors.index.json", "diffusion_pytorch_model.safetensors",
                          "diffusion_pytorch_model.safetensors.index.json"});
}

std::vector<std::string> model_files_in(const Location& folder) {
  // The key stays in the config of an output in another format, which has no such file.
  if (const std::string chosen = chosen_weights(config_if_readable(folder / config_name)); !chosen.empty()) {
    require_inside_folder(chosen, folder / config_name);
    if (lexists(folder / chosen)) return {chosen};
  }
  std::vector<NamedWeights> all = safetensors_among(list_folder(folder));
  if (all.empty()) return {};
  const auto by_preference = [](const NamedWeights& one) { return one.name.preference(); };
  const NamedWeights best = std::ranges::min(all, {}, by_preference);
  if (best.name.role() == WeightsName::Role::model && best.name.stem != "consolidated")
    return files_of_save(folder, all, best);
  std::vector<NamedWeights> usual;
  std::vector<NamedWeights> indexes;
  for (const NamedWeights& one : all) {
    if (one.name.role() != WeightsName::Role::none) usual.push_back(one);
    if (one.name.role() == WeightsName::Role::none && one.name.is_index && one.name.precision.empty())
      indexes.push_back(one);
  }
  if (indexes.size() == 1) return {indexes.front().file};
  return usual.empty() ? all_parts(folder, all)
                       : files_of_save(folder, all, std::ranges::min(usual, {}, by_preference));
}

std::string LibraryFiles::file(std::size_t number, std::size_t files) const {
  if (files == 1 && !is_indexed) return stem + std::string(single_ending);
  return fmt::format("{}-{:05}-of-{:05}{}", stem, number, files, single_ending);
}

LibraryFiles library_files_for(const Plan& plan, const Checkpoint& output) {
  const auto all_fit = [&](std::initializer_list<const char*> patterns) {
    return std::ranges::all_of(plan.tensors, [&](const PlannedTensor& one) { return name_fits(one.name, patterns); });
  };
  const auto any_fits = [&](std::initializer_list<const char*> patterns) {
    return std::ranges::any_of(plan.tensors, [&](const PlannedTensor& one) { return name_fits(one.name, patterns); });
  };
  const auto has = [&](std::string_view name) {
    return std::ranges::count(output.side_files, name, &SideFile::name) > 0;
  };

  // A whole model may have an adapter's files beside it. PEFT takes the name `default` out of what it saves.
  const bool awaits_adapter =
      has(adapter_config_name) && !has("adapter_model.safetensors") && !has("adapter_model.bin");
  const bool has_pefts_names = all_fit({"base_model.*", "prompt_*", "prefix_task_*"});
  const bool is_adapter =
      awaits_adapter ? has_pefts_names || all_fit({"*.lora_*"}) : has_pefts_names && any_fits({"*.lora_*"});
  if (is_adapter && !any_fits({"*.default.*"})) return {.stem = "adapter_model", .is_one_file = true};

  const std::string place = component_to_fill(output);
  const Data found = side_config(output, place + std::string(config_name));
  const Data config = found.is_table() ? found : Data();
  if (const std::string chosen = chosen_weights(config); !chosen.empty() && !contains(chosen, '/')) {
    const bool is_index = chosen.ends_with(index_ending);
    return {place + chosen.substr(0, chosen.rfind(single_ending)), !is_index, is_index};
  }
  if (config.has("_diffusers_version") || (config.has("_class_name") && !config.has("architectures")))
    return {place + "diffusion_pytorch_model"};
  if (has("params.json") && any_fits({"tok_embeddings.weight"}) && !has("consolidated.safetensors"))
    return {.stem = "consolidated", .is_one_file = true};
  if (has("open_clip_config.json") && !config.has("model_type") && !config.has("pretrained_cfg"))
    return {.stem = "open_clip_model", .is_one_file = true};
  if (config.is_null() && all_fit({"unet.*", "transformer.*", "text_encoder*", "lora_*"}) &&
      any_fits({"*.lora[._]*"}) && !any_fits({"*.base_layer.*"}))
    return {.stem = "pytorch_lora_weights", .is_one_file = true};
  // timm's configs have this key.
  return {.stem = place + "model", .is_one_file = config.has("pretrained_cfg") && !config.has("model_type")};
}

}  // namespace shardwright::huggingface
