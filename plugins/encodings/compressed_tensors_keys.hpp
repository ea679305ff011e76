// The quantization_config of compressed-tensors, and of NVIDIA's Model Optimizer, which borrows its groups.
#pragma once

#include "common_keys.hpp"

namespace shardwright::encodings {

inline KnownKeys compressed_tensors_keys() {
  const Data::List formats{"dense",           "float-quantized",      "int-quantized",
                           "mixed-precision", "mxfp4-pack-quantized", "mxfp6-pack-quantized",
                           "mxfp8-quantized", "naive-quantized",      "nvfp4-pack-quantized",
                           "pack-quantized"};
  const KnownKeys weights = KnownKeys()
                                .implemented({"block_structure", "group_size", "scale_dtype", "symmetric"})
                                .only("strategy", {"tensor", "channel", "group", "tensor_group", "block"})
                                .only("type", {"float", "int"})
                                .only("num_bits", {1, 2, 3, 4, 5, 6, 7, 8})
                                .only("actorder", {false, true, "weight", "static", "group", "dynamic"})
                                .refused({"dynamic"})
                                .harmless({"observer", "observer_kwargs", "zp_dtype"});
  const KnownKeys group = KnownKeys()
                              .table("weights", weights)
                              .only("format", formats)
                              .implemented({"targets"})
                              .harmless({"input_activations", "output_activations"});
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

inline KnownKeys modelopt_keys() {
  const Data::List algorithms{"FP8",
                              "FP8_PER_CHANNEL_PER_TOKEN",
                              "FP8_PB_WO",
                              "MIXED_PRECISION",
                              "MXFP4",
                              "MXFP8",
                              "NVFP4",
                              "NVFP4_AWQ",
                              "W4A16_AWQ",
                              "W4A16_MXFP4",
                              "W4A16_NVFP4",
                              "W4A8_MXFP4_FP8",
                              "W4A8_NVFP4_FP8",
                              "W8A16",
                              "W8A8_SQ_PER_CHANNEL"};
  // The stored tensors show which modules have a `pre_quant_scale`.
  const auto with_algorithm = [&](KnownKeys keys) {
    return keys.only("quant_algo", algorithms)
        .implemented({"group_size"})
        .harmless({"pre_quant_scale"})
        .refused({"has_zero_point", "lora_rank"});
  };
  return with_algorithm(compressed_tensors_keys())
      .tables("quantized_layers", with_algorithm({}))
      .harmless({"kv_cache_deployment_supported", "kv_cache_quant_algo", "kv_cache_quantized_layers",
                 "kv_cache_schema_version"});
}

}  // namespace shardwright::encodings
