// The quantization_config of the programs that write FP8 and little else.
#pragma once

#include "common_keys.hpp"

namespace shardwright::encodings {

/// transformers, DeepSeek, AutoFP8, auto-round and GPTQModel all call their method `fp8`.
inline KnownKeys fp8_keys() {
  const Data::List types{"fp8",         "e4m3",          "e5m2",        "e4m3fnuz",
                         "float8_e4m3", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"};
  Data::List of_experts = types;
  of_experts.emplace_back("fp4");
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
      .only("expert_dtype", of_experts)
      .only("store_dtype", types)
      .only("scale_fmt", {"float", "ue8m0"})
      .only("bits", {8})
      .only("sym", {true})
      .only("method", {"fp8"})
      .tables("dynamic", KnownKeys().harmless({"bits", "fmt", "format"}).refused({"weight_block_size"}))
      .implemented({"activation_scheme"})
      .harmless({"act_per_tensor", "kv_cache_quant_algo"});
}

inline KnownKeys fbgemm_keys() { return common_keys().harmless({"activation_scale_ub"}); }

}  // namespace shardwright::encodings
