// What `plan` says of the collectives, and with --training of the gradients.
#pragma once

#include "commands/commands.hpp"

namespace shardwright {

/// For one pass, with activations in the dtype of the weights. A model that cannot be traced gets a note instead.
void add_traffic(const Context& context, const Model& model, const Plan& plan, Result& result);

}  // namespace shardwright
