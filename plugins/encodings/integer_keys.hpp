// The quantization_config of GPTQ and AWQ, as transformers, AutoGPTQ, AutoAWQ, GPTQModel and auto-round write it.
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

}  // namespace shardwright::encodings
