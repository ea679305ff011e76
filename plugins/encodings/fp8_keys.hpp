// The quantization_config of each program that writes FP8.
#pragma once

#include "common_keys.hpp"

namespace shardwright::encodings {

/// transformers, DeepSeek, AutoFP8, auto-round and GPTQModel all call their method `fp8`.
inline KnownKeys fp8_keys() {
  const Data::List types{"fp8",         "e4m3",          "e5m2",        "e4m3fnuz",
                         "float8_e4m3", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"};
  // auto-round lists the modules that it leaves plain, and a head that it does not.
  const KnownKeys of_one_module =
      common_keys().only("bits", {8, 16, 32}).only("sym", {true}).harmless({"data_type", "group_size"});
  return common_keys()
      .tables("extra_config", of_one_module)
      .implemented({"weight_block_size"})
      .only("weight_scale_method", {"tensor", "row", "block"})
      .only("weight_scale_semantics", {"inverse"})
      // The tensors' own dtypes and shapes say all that these do.
      .harmless(
          {"data_type", "desc_act", "group_size", "is_checkpoint_fp8_serialized", "pack_dtype", "weight_per_tensor"})
      .only("fmt", types)
      .only("format", types)
      .only("checkpoint_format", types)
      .only("expert_dtype", types)
      .only("store_dtype", types)
      .only("scale_fmt", {"float", "ue8m0"})
      .only("bits", {8})
      .only("sym", {true})
      .only("method", {"fp8"})
      .tables("dynamic", KnownKeys().harmless({"bits", "fmt", "format"}).refused({"weight_block_size"}))
      .harmless({"act_per_tensor", "activation_scheme", "kv_cache_quant_algo"});
}

inline KnownKeys fbgemm_keys() { return common_keys().harmless({"activation_scale_ub"}); }

inline KnownKeys compressed_tensors_keys() {
  const Data::List formats{"float-quantized", "naive-quantized", "mixed-precision", "dense"};
  const KnownKeys weights = KnownKeys()
                                .implemented({"block_structure", "group_size"})
                                .only("strategy", {"tensor", "channel", "group", "block"})
                                .only("type", {"float"})
                                .only("num_bits", {8})
                                .only("symmetric", {true})
                                .only("actorder", {false, "weight", "static"})
                                .refused({"dynamic"})
                                .except("scale_dtype", {"torch.uint8"}, {.cause = "such scales are exponents"})
                                .harmless({"observer", "observer_kwargs", "zp_dtype"});
  const KnownKeys group = KnownKeys()
                              .table("weights", weights)
                              .only("format", formats)
                              .harmless({"input_activations", "output_activations", "targets"});
  const KnownKeys sparsity =
      KnownKeys()
          .only("format", {"dense"}, {.cause = "the `sparsity_config` says that zeros are left out of the tensors"})
          .harmless({"global_sparsity", "ignore", "registry_requires_subclass", "sparsity_structure", "targets"});
  return common_keys()
      .tables("config_groups", group)
      .only("format", formats)
      .table("sparsity_config", sparsity)
      .refused({"moe_sparsity_config"})
      .refused(
          {"transform_config"},
          {.cause = "the weights were rotated, and may need their inputs and outputs rotated as the model runs",
           .works = "--allow-key transform_config, only if each `location` in it is weight_input or weight_output"})
      .harmless(
          {"global_compression_ratio", "quantization_status", "run_compressed", "use_optimized_inference", "version"});
}

/// NVIDIA's Model Optimizer writes compressed-tensors' groups, beside keys of its own.
inline KnownKeys modelopt_keys() {
  return compressed_tensors_keys()
      .only("quant_algo", {"FP8", "FP8_PER_CHANNEL_PER_TOKEN"})
      .harmless({"group_size", "kv_cache_quant_algo"});
}

}  // namespace shardwright::encodings
