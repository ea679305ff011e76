// A GPU and the network that it sits in, from a file in configs/gpus.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace shardwright::cost {

inline constexpr double gib = 1 << 30;

/// Rates are for each second, and links for one GPU in one direction.
struct Gpu {
  std::string name;
  double memory_bytes = 0;
  double memory_bytes_per_s = 0;
  double bf16_flops = 0;
  /// 0 if it has no fp8.
  double fp8_flops = 0;
  /// The share of the peak that a large matrix product reaches.
  double sustained = 0;
  std::int64_t per_node = 0;
  double nvlink_bytes_per_s = 0;
  /// 0 if the file describes a single node.
  double network_bytes_per_s = 0;
};

Gpu read_gpu(const std::filesystem::path& file);

}  // namespace shardwright::cost
