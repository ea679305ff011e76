// The keys of PEFT's LoraConfig, and those that trainers add to it.
#pragma once

#include <shardwright/known_keys.hpp>

namespace shardwright::lora {

inline KnownKeys lora_keys() {
  const Explanation changed_base{
      .cause = "such a start takes part of each weight out of the base, so the adapter does not fit the original",
      .works =
          "save it as plain LoRA, with PEFT's save_pretrained(..., path_initial_model_for_weight_conversion=...), "
          "which LoftQ lacks; or give the changed base that it was trained on, with --allow-key init_lora_weights"};
  const Explanation other_sum{.cause = "such an adapter is more than a product B A added to a module's weight",
                              .works = "the model that PEFT's merge_and_unload() gives"};
  return KnownKeys()
      .implemented({"alpha_pattern", "base_model_name_or_path", "ensure_weight_tying", "fan_in_fan_out", "lora_alpha",
                    "lora_bias", "modules_to_save", "peft_type", "r", "rank_pattern", "revision", "target_parameters",
                    "task_type", "trainable_token_indices", "use_dora", "use_rslora"})
      // These starts set only A and B.
      .only("init_lora_weights", {true, false, "gaussian", "eva", "orthogonal", "mica", "nora"}, changed_base)
      // What was trained: the stored tensors show that.
      .only("bias", {"none", "all", "lora_only"})
      .harmless({"exclude_modules", "layers_pattern", "layers_to_transform", "target_modules"})
      // Options of a start or a variant that another key switches on. They stay when PEFT converts an adapter.
      .harmless({"astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config", "qalora_group_size"})
      // Provenance, and how it was trained or is to be loaded.
      .harmless({"auto_mapping", "inference_mode", "lora_dropout", "lora_dtype", "lorap_emb_lr", "lorap_lr_ratio",
                 "loraplus_lr_embedding", "loraplus_lr_ratio", "megatron_config", "megatron_core", "merge_weights",
                 "model_type", "peft_version", "runtime_config", "transformers_version", "unsloth_version"})
      .refused({"kasa_config", "monteclora_config", "use_bdlora", "velora_config"}, other_sum)
      .refused({"alora_invocation_tokens", "arrow_config", "enable_lora", "layer_replication", "use_qalora"},
               {.cause = "such an adapter changes how the model runs, and not only its weights"});
}

}  // namespace shardwright::lora
