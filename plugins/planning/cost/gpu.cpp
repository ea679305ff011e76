#include "cost/gpu.hpp"

#include <shardwright/text.hpp>

#include "cost/shipped.hpp"

namespace shardwright::cost {

Gpu read_gpu(const std::filesystem::path& file) {
  const Data keys = gpu_shelf.read(file);
  keys.allow_only({"extends", "memory_gb", "memory_gb_per_s", "bf16_tflops", "fp8_tflops", "sustained", "gpus_per_node",
                   "nvlink_gb_per_s", "network_gb_per_s"});
  const auto figure = [&](const char* key) { return number_within(keys.at(key), 0.001, 1e6); };
  const auto optional = [&](const char* key) { return keys.has(key) ? figure(key) : 0; };
  return {.name = file.stem(),
          // Memory that is sold as 80 GB has 80 × 2^30 bytes.
          .memory_bytes = figure("memory_gb") * gib,
          .memory_bytes_per_s = figure("memory_gb_per_s") * 1e9,
          .bf16_flops = figure("bf16_tflops") * 1e12,
          .fp8_flops = optional("fp8_tflops") * 1e12,
          .sustained = keys.has("sustained") ? number_within(keys["sustained"], 0.01, 1) : 0.8,
          .per_node = keys.has("gpus_per_node") ? keys["gpus_per_node"].as_count() : 8,
          .nvlink_bytes_per_s = figure("nvlink_gb_per_s") * 1e9,
          .network_bytes_per_s = optional("network_gb_per_s") * 1e9};
}

}  // namespace shardwright::cost
