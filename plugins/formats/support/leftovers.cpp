#include "leftovers.hpp"

#include <algorithm>
#include <array>

namespace shardwright {
namespace {

/// These hold tensors under their parameters' names, which are no further part of the model.
constexpr std::array copy_keys{"optimizer", "frozen_param_fragments", "ema", "model_ema", "ema_model"};

bool holds_weights(const std::string& key, const pickle::Value& value) {
  bool found = false;
  for_each_leaf(value, StatePath(1, key), [&](const StatePath& path, const pickle::Value& leaf) {
    const std::string name = dotted(path);
    found = found || (torch::is_tensor(leaf) && (name.ends_with("weight") || name.ends_with("bias")));
  });
  return found;
}

}  // namespace

void account_for_other_keys(Gatherer& gatherer, const pickle::Value& state,
                            const std::function<bool(const std::string&)>& is_read) {
  for (const auto& [name, value] : state.entries()) {
    const std::string key(name->text);
    if (key.empty() || value->is_none() || is_read(key)) continue;
    if (std::ranges::count(copy_keys, key) == 0 && holds_weights(key, *value)) {
      gatherer.object(key, "the training script saved these weights beside the model's");
    } else {
      gatherer.leave_out(key, "the trainer's bookkeeping");
    }
  }
}

}  // namespace shardwright
