#include "job/checkpoint_options.hpp"

namespace shardwright {

std::vector<Option> checkpoint_options() {
  using enum OptionType;
  return {
      {"base", "--base", model, "MODEL", "the model that it was trained from, for what the checkpoint lacks"},
      {"state", "--state", text, "PATH", "which nested state is the model, such as `ema` (default: `model`)"},
      {"names", "--names", text, "NAMING", "whose names the tensors have (default: detected); `stored` keeps them"},
      {"rename", "", other},
      {"weights_only", "--weights-only", flag, "", "leave out the optimizer's state and all else but the model"},
      {"output.names", "--output-names", text, "NAMING", "write the tensors under a trainer's names"},
  };
}

}  // namespace shardwright
