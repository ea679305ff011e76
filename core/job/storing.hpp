// The end of every conversion: from the state dict and its plan to what a format stores.
#pragma once

#include <shardwright/state_dict.hpp>

#include "checkpoint/writing.hpp"
#include "job/input.hpp"

namespace shardwright {

/// As tensors_of() lists them.
std::vector<StateDict::Tensor> stored_tensors(const Model& model);

/// The model's tensors, with a config and files that describe them. Unless a copy of a tied table is dropped,
/// they are in the order of its plans.
StateDict converted(const Context& context, const Input& input, const Model& model, HeadCopy copy);

struct Conversion {
  Model model;
  /// As converted() gives it.
  StateDict state;
  /// The stacks of which the model has only the first member. The state has all.
  std::vector<FirstMember> firsts{};
};

/// For an input that is_repacked(): the model as --like and --quantise store it.
Conversion repacked(const Context& context, Input& input, HeadCopy copy);

/// What a job makes of its input for a format, up to that format's naming. Throws if the input is not fit to be
/// written.
Conversion conversion_to(const Context& context, Input& input, const std::string& format, bool is_cut);

/// `why` follows a comma.
void leave_out_training_state(const Input& input, const std::string& why, Account& account);

/// Adds the input's training state to `state`, or to its account if the format does not take it.
void add_training_state(const Context& context, const Input& input, const std::string& format, StateDict& state);

/// Adds the state's training state to the plan of its model. An item with its parameter's shape is cut as that is. Any
/// other lies on the stages that have its parameter, and is cut by fsdp alone, or with `keeps_others_whole` not at all.
void plan_training_state(const StateDict& state, bool keeps_others_whole, Plan& plan);

/// Adds the state's account to the job's. Throws if anything in it is unsettled.
Payload payload_of(const Context& context, const Input& input, const std::string& format, StateDict state, Plan plan);

}  // namespace shardwright
