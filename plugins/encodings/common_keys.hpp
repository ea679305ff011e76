// The keys that quantisers write whatever the method.
#pragma once

#include <shardwright/known_keys.hpp>

namespace shardwright::encodings {

/// How a weight's values were chosen, which has no bearing on how they are read.
inline const KnownKeys::Keys& calibration_keys() {
  static const KnownKeys::Keys keys{// GPTQ's
                                    "act_group_aware", "batch_size", "cache_block_outputs", "damp_auto_increment",
                                    "damp_percent", "dataset", "model_seqlen", "module_name_preceding_first_block",
                                    "mse", "pad_token_id", "static_groups", "tokenizer", "true_sequential",
                                    // auto-round's
                                    "amp", "enable_alg_ext", "enable_minmax_tuning", "enable_norm_bias_tuning",
                                    "enable_quanted_input", "gradient_accumulate_steps", "iters", "low_gpu_mem_usage",
                                    "lr", "minmax_lr", "n_samples", "nsamples", "seed", "seqlen", "train_bs",
                                    "use_quant_input"};
  return keys;
}

inline KnownKeys common_keys() {
  return KnownKeys()
      .implemented({"quant_method"})
      .harmless(calibration_keys())
      // Provenance. GPTQModel keeps under `meta` what it does not need to load a model.
      .harmless({"autoround_version", "meta", "model_file_base_name", "model_name_or_path", "producer", "provider",
                 "quant_library", "transformers_version"})
      // Which modules are quantised: the stored tensors show that.
      .harmless({"block_name_to_quantize", "exclude_modules", "ignore", "ignored_layers", "lm_head",
                 "modules_in_block_to_quantize", "modules_to_convert", "modules_to_not_convert", "quant_block_list",
                 "to_quant_block_names"})
      // How a loader is to run the model. Activations are run as f32 here.
      .harmless({"act_bits", "act_data_type", "act_dynamic", "act_group_size", "act_sym", "dequantize",
                 "kv_cache_scheme", "packed_modules_mapping", "scale_dtype", "static_attention_dtype",
                 "static_attention_granularity", "static_kv_dtype", "static_kv_granularity"})
      .refused({"rotation", "rotation_config", "rotation_configs"},
               {.cause = "the weights were rotated, and need their inputs rotated as the model runs"})
      .refused({"adapter"}, {.cause = "the weights were quantised to go with a low-rank correction"})
      .refused({"activation"}, {.cause = "GPTQModel passes quantised activations from one module to the next"});
}

}  // namespace shardwright::encodings
