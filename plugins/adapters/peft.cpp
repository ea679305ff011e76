// An adapter as PEFT's save_pretrained writes it, or as a trainer saves the model that PEFT has wrapped.
#include <fmt/format.h>

#include <algorithm>
#include <shardwright/adapter_format.hpp>
#include <shardwright/files.hpp>
#include <shardwright/plugin.hpp>
#include <shardwright/text.hpp>

#include "peft_config.hpp"
#include "peft_parting.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::peft;

/// How the names in an adapter's file start.
constexpr std::string_view adapter_prefix = "base_model.";

Data adapter_config(const OpenModel& adapter) {
  if (!adapter.is_adapter())
    throw Error(fmt::format("{} is no adapter", adapter.label()),
                {.cause = adapter.state().file(adapter_config_name) == nullptr
                              ? fmt::format("it has no {}", adapter_config_name)
                              : "its weights are a whole model's",
                 .works = "a folder as PEFT's save_pretrained writes it, or a trainer's save of a PEFT model"});
  Data config = read_json(adapter.opened(), adapter_config_name);
  if (config.has("lora_alpha") && !states_alpha(config) && config["alpha_pattern"].as_table().empty()) {
    throw Error(fmt::format("the adapter {} has an alpha of 0, so it would change nothing", adapter.label()),
                {.where = config["lora_alpha"].origin(),
                 .cause = "verl writes that where it does not know the alpha",
                 .works = "--adapter-alpha N, with the alpha that it was trained with"});
  }
  return config;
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

  Parted part(const OpenModel& model, const AdapterChoices& choices, Checkpoint& checkpoint,
              TrainingState& training) const override {
    return part_checkpoint(model, choices, recognise(checkpoint), checkpoint, training);
  }

  void require_loadable(const OpenModel& input) const override {
    const auto& tensors = input.state().tensors;
    const bool is_saved = input.is_adapter();
    const bool is_wrapped = std::ranges::any_of(
        tensors, [](const StateDict::Tensor& one) { return one.name.find(adapter_prefix) != std::string::npos; });
    const auto live = std::ranges::find_if(tensors, [&](const StateDict::Tensor& tensor) {
      // Some published models keep their adapters' modules, but none keeps PEFT's outer one.
      if (tensor.is_training_state || (!input.checkpoint().provenance && !tensor.name.starts_with(adapter_prefix)))
        return false;
      const std::vector<std::string> parts = split(tensor.name, '.');
      // PEFT's own file has such names for the biases of a copied module.
      if (is_saved && parts.back() == "bias" && contains(parts, "modules_to_save")) return false;
      return (!is_saved && contains(parts, "base_layer")) || (is_wrapped && contains(parts, usual_adapter));
    });
    if (live == tensors.end()) return;
    throw Error(
        fmt::format("{} holds an adapter as PEFT has it while training", input.label()),
        {.cause = fmt::format("it has {}, and only LoRA's tensors are told from their base's", live->name),
         .works = "the model as PEFT's merge_and_unload leaves it; or `merge --names stored`, which keeps these "
                  "names"});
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
