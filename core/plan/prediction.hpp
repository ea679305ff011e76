// Multi-token prediction layers. No step runs them, but they are cut as the model's blocks are, on its last stage.
#pragma once

#include <shardwright/model.hpp>

#include "model/assembler.hpp"

namespace shardwright {

/// Describes those that lie among the assembler's unclaimed tensors. Checkpoints store them in many ways, so a part
/// that fits no block of the model is left unclaimed, and is no error.
void add_prediction_layers(Model& model, const Data& config, Assembler& assembler);

}  // namespace shardwright
