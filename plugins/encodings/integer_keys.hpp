// The quantization_config of GPTQ, AWQ and auto-round, as transformers, AutoGPTQ, AutoAWQ and others write it.
#pragma once

#include "common_keys.hpp"

namespace shardwright::encodings {

inline KnownKeys grouped_keys(const Data::List& bits) {
  // Zeros are stored, and read, whether or not they are symmetric.
  const KnownKeys::Keys symmetry{"sym", "zero_point"};
  const KnownKeys of_some_modules = KnownKeys()
                                        .implemented({"desc_act", "group_size"})
                                        .only("bits", bits)
                                        .harmless(symmetry)
                                        .harmless(calibration_keys())
                                        .harmless({"fallback", "gptaq", "hessian"});
  return common_keys()
      .implemented({"desc_act", "group_size"})
      .only("bits", bits)
      .tables("dynamic", of_some_modules)
      .harmless(symmetry)
      .only("pack_dtype", {"int32", "torch.int32"})
      .only("data_type", {"int", "int_sym", "int_asym", "rtn_int", "rtn_int_sym"})
      .refused({"extra_config", "packing_format", "regex_config", "super_bits", "super_group_size"})
      // Which kernels are to run it.
      .harmless({"backend", "disable_exllama", "do_fuse", "exllama_config", "fuse_max_seq_len", "max_input_length",
                 "modules_to_fuse", "use_cuda_fp16", "use_exllama"});
}

inline KnownKeys gptq_keys() {
  const Data::List formats{"gptq", "gptq_v2"};
  return grouped_keys({2, 3, 4, 8})
      .only("method", {"gptq"})
      .only("format", formats)
      .only("checkpoint_format", formats)
      .refused({"is_marlin_format"}, {.cause = "the weights are repacked for a kernel"});
}

inline KnownKeys awq_keys() {
  return grouped_keys({4})
      .implemented({"q_group_size"})
      .only("w_bit", {4})
      .only("method", {"awq"})
      .only("version", {"gemm"})
      .only("format", {"gemm"})
      .only("checkpoint_format", {"gemm"})
      .except("backend", {"llm-awq"}, {.cause = "the weights are repacked for a kernel"});
}

inline KnownKeys auto_round_keys() {
  const Data::List bits{2, 3, 4, 5, 6, 7, 8, 16, 32};
  const Data::List types{"int",         "int_sym",
                         "int_asym",    "rtn_int",
                         "rtn_int_sym", "float",
                         "fp",          "fp8",
                         "fp8_sym",     "fp8_e4m3",
                         "fp8_e5m2",    "fp16",
                         "bf16",        "mx_fp",
                         "mx_fp4",      "mx_fp8",
                         "mx_fp4e2m1",  "mx_fp8e4m3",
                         "mx_fp_rceil", "nv_fp",
                         "nv_fp4",      "nv_fp4_with_static_gs"};
  KnownKeys of_one_module = common_keys()
                                .implemented({"group_size"})
                                .only("bits", bits)
                                .only("data_type", types)
                                .harmless({"sym"})
                                .refused({"super_bits", "super_group_size"});
  return KnownKeys(of_one_module)
      .tables("extra_config", of_one_module)
      .only("packing_format", {"auto", "auto_round", "auto_round:auto_gptq", "auto_round:gptq", "auto_round:gptqmodel",
                               "auto_round:auto_awq", "auto_round:awq", "auto_round:llm_compressor", "auto_round:fp8",
                               "auto_round:fp8_static", "auto_round:mx_fp", "auto_round:mx_fp_rceil",
                               "auto_round:nv_fp", "auto_round:nv_fp4_with_static_gs"})
      .only("fmt", {"e4m3", "e5m2"})
      .implemented({"backend"})
      .harmless({"activation_scheme", "supported_types", "weight_block_size"})
      .refused({"desc_act", "dynamic", "regex_config"});
}

}  // namespace shardwright::encodings
