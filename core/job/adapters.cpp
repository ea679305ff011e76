#include "job/adapters.hpp"

#include <fmt/format.h>

#include <shardwright/adapter.hpp>

#include "base/file.hpp"
#include "base/parse.hpp"
#include "base/text.hpp"
#include "checkpoint/folders/hub_cache.hpp"
#include "checkpoint/namings/renaming.hpp"
#include "checkpoint/side_files.hpp"
#include "checkpoint/tensors.hpp"
#include "model/adapting.hpp"
#include "model/reading.hpp"
#include "model/tree.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

Data adapter_config(const Input& adapter) {
  if (!is_adapter(adapter))
    throw Error(fmt::format("{} is no adapter", adapter.label()),
                {.cause = adapter.state().file(adapter_config_name) == nullptr
                              ? fmt::format("it has no {}", adapter_config_name)
                              : "its weights are a whole model's",
                 .works = "a folder with only an adapter's files, as PEFT's save_pretrained writes them"});
  return read_json_file(adapter.checkpoint().folder / adapter_config_name);
}

/// A revision means nothing to a local folder, here as in transformers.
std::string base_name(const Data& config, const Input& adapter) {
  const Data& name = config["base_model_name_or_path"];
  if (!name.is_text()) return {};
  const bool is_local =
      fs::exists(typed_path(name.as_text(), adapter.checkpoint().folder)) || fs::exists(name.as_text());
  return is_local || !config["revision"].is_text() || config.text("revision").empty()
             ? name.as_text()
             : name.as_text() + "@" + config.text("revision");
}

}  // namespace

bool is_adapter(const Checkpoint& checkpoint) {
  // A whole model may have been saved with its adapter's files beside it.
  return std::ranges::count(checkpoint.side_files, adapter_config_name, &SideFile::name) > 0 &&
         std::ranges::any_of(checkpoint.tensors,
                             [](const StoredTensor& tensor) { return tensor.name.starts_with(adapter_prefix); });
}

void refuse_live_adapter(const Input& input) {
  const bool has_config = is_adapter(input);
  const auto& tensors = input.state().tensors;
  const auto any_name = [&](std::string_view part) {
    return std::ranges::any_of(tensors,
                               [&](const StateDict::Tensor& one) { return one.name.find(part) != std::string::npos; });
  };
  const bool is_wrapped = any_name(adapter_prefix);
  const auto is_live = [&](const StateDict::Tensor& tensor) {
    // Some published models keep their adapters' modules, but none keeps PEFT's outer one.
    if (tensor.is_training_state || (!input.checkpoint().provenance && !tensor.name.starts_with(adapter_prefix)))
      return false;
    const std::vector<std::string> parts = split(tensor.name, '.');
    const auto lora = std::ranges::find_if(
        parts, [](const std::string& part) { return part == "lora_A" || part == "lora_embedding_A"; });
    if (lora == parts.end())
      return (!has_config && contains(parts, "base_layer")) || (is_wrapped && contains(parts, "default"));
    // In memory the adapter's own name follows, such as `default`.
    return lora + 1 != parts.end() && lora[1] != "weight" && lora[1] != "bias";
  };
  const auto live = std::ranges::find_if(tensors, is_live);
  if (live == tensors.end()) return;
  std::string folder = "FOLDER";
  for (const fs::path& entry : fs::is_directory(input.path()) ? list_folder(input.path()) : std::vector<fs::path>()) {
    std::error_code unreadable;
    if (fs::exists(entry / adapter_config_name, unreadable)) folder = entry.string();
  }
  const bool is_lora = any_name(".lora_");
  const std::string fold = is_lora ? fmt::format(
                                         "`merge BASE --adapter {}`, with the model that it started from and the "
                                         "adapter as PEFT's save_pretrained writes it",
                                         folder)
                                   : "the model as PEFT's merge_and_unload leaves it";
  throw Error(fmt::format("{} holds {} adapter as PEFT has it while training, which cannot be read yet", input.label(),
                          is_lora ? "a LoRA" : "an"),
              {.cause = fmt::format("it has {}, and no library loads a model from such names", live->name),
               .works = fold + "; or `merge --names stored`, which keeps these names"});
}

Data with_base(const Context& context, const Input& adapter) {
  Data settings = context.settings;
  if (settings.has("base")) return settings;
  // A split adapter's relative path leads nowhere, and that of the original does.
  if (adapter.checkpoint().plan && settings.has("against")) {
    if (const Input original(context, "against"); is_adapter(original) && !original.checkpoint().plan)
      return with_base(context, original);
  }
  const Data name = adapter_config(adapter)["base_model_name_or_path"];
  if (!name.is_text() || name.as_text().empty())
    throw Error(fmt::format("{} is an adapter, and does not name its base model", adapter.label()),
                {.works = "--base MODEL"});
  Data base{{"name", base_name(adapter_config(adapter), adapter)}, {"base", adapter.checkpoint().folder.string()}};
  base.set_origin(name.origin());
  settings.set("base", std::move(base));
  return settings;
}

void require_revision(const Data& model, const Input& opened, const Input& adapter) {
  const Data config = adapter_config(adapter);
  const std::string wanted = base_name(config, adapter);
  if (config["base_model_name_or_path"] != model["name"] || wanted == model.text("name")) return;
  if (locate_model(wanted, {}, config["revision"].origin()) == opened.path()) return;
  throw Error(fmt::format("the adapter was trained on the revision {} of {}", config.text("revision"), opened.label()),
              {.works = fmt::format("{} as the model; or {}@main, to use that all the same", wanted, opened.label())});
}

void show_tied_head(Model& model, const Registry& registry, const Input& base, const Input& adapter) {
  if (!model.family.empty() || base.config().is_null()) return;
  if (const Vocabulary tokens = base.vocabulary(base.state()); !tokens.table.empty() && tokens.head.empty())
    add_implied_head(*model.root, registry, base.config(), tokens.table, parameters_of(adapter.state()));
}

void refuse_unseen_tie(const Model& model, const Registry& registry, const Input& base, const Input& adapter) {
  const Data config = adapter_config(adapter);
  const Vocabulary tokens = base.vocabulary(base.state());
  const std::vector<std::string> path = split(tokens.table, '.');
  if (path.size() < 2 || base.state().find(tokens.head) != nullptr || config["ensure_weight_tying"] == Data(true))
    return;
  const std::string& module = path[path.size() - 2];
  const bool is_copied = config["modules_to_save"].is_list() &&
                         std::ranges::any_of(config["modules_to_save"].as_texts(), [&](const std::string& saved) {
                           return ("." + tokens.table).find(saved + ".") != std::string::npos;
                         });
  const bool is_changed =
      is_copied || std::ranges::any_of(adapter.state().tensors, [&](const StateDict::Tensor& tensor) {
        return tensor.name.find("." + module + ".lora_") != std::string::npos;
      });
  std::int64_t places = 0;
  for_each_node<Parameter>(*model.root,
                           [&](const Parameter& parameter) { places += parameter.name == tokens.table ? 1 : 0; });
  if (!is_changed || places != 1 || base.config().is_null() ||
      Reading(registry, {}, base.config()).value("shares_table", true) != Data(true))
    return;
  throw Error(
      fmt::format("cannot fold the adapter into {}", tokens.table),
      {.cause = "the head shares that tensor and would change with it, and nothing gives the name of a head of its own",
       .works = "keep the adapter beside the model: split it on its own, with --base"});
}

void join_adapter(Model& model, const Context& context, const Input& adapter, Joining how) {
  const Data config = adapter_config(adapter);
  Adapter::Tensors tensors;
  for (auto& [name, parameter] : parameters_of(adapter.state())) {
    model.added.insert(name);
    tensors.push_back(std::move(parameter));
  }
  adapt(model.root, context.registry, config, tensors, how == Joining::fold, context.settings["allow_key"].as_texts());
}

}  // namespace shardwright
