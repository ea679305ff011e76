// SplitMix64. The standard distributions differ between libraries, and the plan must not.
#pragma once

#include <cmath>
#include <cstdint>

namespace shardwright::pipeline {

class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) {}

  int below(std::size_t limit) { return static_cast<int>((next() >> 32) * limit >> 32); }
  bool one_in(std::size_t ways) { return below(ways) == 0; }
  /// With mean 1.
  double exponential() { return -std::log(static_cast<double>((next() >> 11) + 1) * 0x1p-53); }

 private:
  std::uint64_t next() {
    std::uint64_t bits = state_ += 0x9E3779B97F4A7C15;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
    return bits ^ (bits >> 31);
  }

  std::uint64_t state_;
};

}  // namespace shardwright::pipeline
