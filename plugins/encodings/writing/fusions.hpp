// The projections that vLLM and SGLang load into one matrix, which then has one global scale.
#pragma once

#include <string>
#include <vector>

namespace shardwright::encodings {

/// As Encoding::fused.
std::vector<std::vector<std::string>> fused_among(const std::vector<std::string>& weights);

}  // namespace shardwright::encodings
