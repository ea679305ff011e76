// Tensors that hold several logical ones. These functions are given each tensor under its name in memory, as one part.
// They say which parts it has, and regroup those if `form` holds them otherwise.
#pragma once

#include <cstddef>
#include <map>
#include <shardwright/model_library.hpp>
#include <shardwright/values.hpp>

namespace shardwright::huggingface {

/// Tensors that take the place of others.
class Regrouping {
 public:
  /// `others` are positions in the arrangement. The new tensors go where the first of them was.
  void replace(const std::vector<std::size_t>& others, Arrangement tensors) {
    for (const std::size_t position : others) changes_[position];
    changes_[std::ranges::min(others)] = std::move(tensors);
  }

  void apply(Arrangement& all) {
    if (changes_.empty()) return;
    Arrangement result;
    for (std::size_t i = 0; i < all.size(); ++i) {
      if (const auto change = changes_.find(i); change != changes_.end()) {
        std::ranges::move(change->second, std::back_inserter(result));
      } else {
        result.push_back(std::move(all[i]));
      }
    }
    all = std::move(result);
  }

 private:
  std::map<std::size_t, Arrangement> changes_;
};

/// `style` is a type's table of `experts`, and `config` the whole model's.
void regroup_experts(Arrangement& all, const Data& style, const Data& config, Form form);

/// `fusion` is one of a type's `fusions`, and `config` that type's.
void regroup_fused(Arrangement& all, const Data& fusion, const Data& config, Form form);

}  // namespace shardwright::huggingface
