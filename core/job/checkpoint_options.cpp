#include "job/checkpoint_options.hpp"

namespace shardwright {

std::vector<Option> checkpoint_options() {
  using enum OptionType;
  return {{"base", "--base", model, "MODEL", "the model that it was trained from, for what the checkpoint lacks"}};
}

}  // namespace shardwright
