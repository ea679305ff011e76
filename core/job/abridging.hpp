// A job that changes no tensor needs a module tree only for the tensors' order and cuts. One expert of each stack gives
// those for all, and the tree of a large mixture is then a hundredth of the size.
#pragma once

#include <optional>

#include "checkpoint/alike_stacks.hpp"
#include "job/input.hpp"
#include "plan/planner.hpp"

namespace shardwright {

/// A model whose stacks of alike members hold only the first.
struct Abridged {
  Model model;
  /// In the order of the model's tensors.
  std::vector<FirstMember> firsts{};
  /// One for each of those. They point into the input's state.
  std::vector<AlikeStack> stacks{};

  /// Those of the whole model, in its order.
  std::vector<StateDict::Tensor> tensors() const;
};

/// In place of Input::model(family, rules). A stack stays whole if anything tells its members apart. Nothing if all do,
/// or if the model is at fault: the whole one then gives the error.
std::optional<Abridged> abridged_model(const Input& input, const std::string& family, const std::vector<Rule>& rules);

/// The same in place of Input::model(), or of Input::whole(). Nothing too if the job could change any one tensor, or
/// choose its cut, by code that must see it.
std::optional<Abridged> abridged_for_writing(const Input& input, bool is_whole);

/// Throws unless the encoding that `config` names packs each member of each stack as it does the first.
void require_packed_alike(const Registry& registry, const Data& config, const std::vector<AlikeStack>& stacks,
                          Work& work);

}  // namespace shardwright
