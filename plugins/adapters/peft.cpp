// An adapter as PEFT's save_pretrained writes it.
#include <fmt/format.h>

#include <algorithm>
#include <shardwright/adapter_format.hpp>
#include <shardwright/files.hpp>
#include <shardwright/plugin.hpp>
#include <shardwright/text.hpp>

namespace {
using namespace shardwright;

constexpr std::string_view adapter_config_name = "adapter_config.json";
/// What PEFT puts before the names of the model that it wraps.
constexpr std::string_view adapter_prefix = "base_model.";

Data adapter_config(const OpenModel& adapter) {
  if (!adapter.is_adapter())
    throw Error(fmt::format("{} is no adapter", adapter.label()),
                {.cause = adapter.state().file(adapter_config_name) == nullptr
                              ? fmt::format("it has no {}", adapter_config_name)
                              : "its weights are a whole model's",
                 .works = "a folder with only an adapter's files, as PEFT's save_pretrained writes them"});
  return read_json_file(adapter.checkpoint().folder / adapter_config_name);
}

class Peft final : public AdapterFormat {
 public:
  std::string config_file() const override { return std::string(adapter_config_name); }

  bool recognise(const Checkpoint& checkpoint) const override {
    // A whole model may have been saved with its adapter's files beside it.
    return std::ranges::count(checkpoint.side_files, adapter_config_name, &SideFile::name) > 0 &&
           std::ranges::any_of(checkpoint.tensors,
                               [](const StoredTensor& tensor) { return tensor.name.starts_with(adapter_prefix); });
  }

  AdapterConfig read(const OpenModel& adapter) const override {
    const Data config = adapter_config(adapter);
    return {config, "peft_type", config["base_model_name_or_path"], config["revision"]};
  }

  void require_loadable(const OpenModel& input) const override {
    const bool has_config = input.is_adapter();
    const auto& tensors = input.state().tensors;
    const auto any_name = [&](std::string_view part) {
      return std::ranges::any_of(
          tensors, [&](const StateDict::Tensor& one) { return one.name.find(part) != std::string::npos; });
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
    for (const Location& entry : is_directory(input.path()) ? list_folder(input.path()) : std::vector<Location>()) {
      std::error_code unreadable;
      if (exists(entry / adapter_config_name, unreadable)) folder = entry.string();
    }
    const bool is_lora = any_name(".lora_");
    const std::string fold = is_lora ? fmt::format(
                                           "`merge BASE --adapter {}`, with the model that it started from and the "
                                           "adapter as PEFT's save_pretrained writes it",
                                           folder)
                                     : "the model as PEFT's merge_and_unload leaves it";
    throw Error(fmt::format("{} holds {} adapter as PEFT has it while training, which cannot be read yet",
                            input.label(), is_lora ? "a LoRA" : "an"),
                {.cause = fmt::format("it has {}, and no library loads a model from such names", live->name),
                 .works = fold + "; or `merge --names stored`, which keeps these names"});
  }

  bool unties(const OpenModel& adapter, const std::string& table) const override {
    const Data config = adapter_config(adapter);
    const std::vector<std::string> path = split(table, '.');
    if (path.size() < 2 || config["ensure_weight_tying"] == Data(true)) return false;
    const std::string& module = path[path.size() - 2];
    const bool is_copied = config["modules_to_save"].is_list() &&
                           std::ranges::any_of(config["modules_to_save"].as_texts(), [&](const std::string& saved) {
                             return ("." + table).find(saved + ".") != std::string::npos;
                           });
    return is_copied || std::ranges::any_of(adapter.state().tensors, [&](const StateDict::Tensor& tensor) {
             return tensor.name.find("." + module + ".lora_") != std::string::npos;
           });
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("peft", registry) { registry.add<Peft>(default_extension); }
