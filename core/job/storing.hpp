// The end of every conversion: from the state dict and its plan to what a format stores.
#pragma once

#include <shardwright/state_dict.hpp>

#include "job/input.hpp"
#include "job/payload.hpp"

namespace shardwright {

/// The planned model's tensors, in the plan's order, with a config and files that describe them. Its account has
/// all that the job has done so far.
StateDict converted(const Context& context, const Input& input, const PlannedModel& planned);

/// Adds the input's training state to both, or to the account if the format does not take it.
void add_training_state(const Context& context, const Input& input, const std::string& format, StateDict& state,
                        Plan& plan);

/// Applies the format's naming, and adds the state's account to the job's. Throws if anything in it is unsettled.
Payload payload_of(const Context& context, const Input& input, const std::string& format, StateDict state, Plan plan);

}  // namespace shardwright
