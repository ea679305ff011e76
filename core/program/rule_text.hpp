// A one-line rule, taken apart.
#pragma once

#include <string_view>
#include <vector>

namespace shardwright {

/// The names point into the text.
struct RuleText {
  struct Tensor {
    /// Whether it starts with `...`.
    bool has_leading = false;
    std::vector<std::string_view> names;
  };

  explicit RuleText(std::string_view rule);

  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
};

}  // namespace shardwright
