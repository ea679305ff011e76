// Signs that a checkpoint is not the whole model, though every file of it can be read.
#pragma once

#include "job/input.hpp"

namespace shardwright {

/// Throws if the format's naming cannot be applied, so that the tensors are not yet the model's.
void require_convertible(const Input& input);

/// Where the files cannot show that none is missing, throws unless the config does or the user vouches for it.
void require_complete(const Context& context, const Input& input);

/// Throws if the files of ranks, or those that go with a base, do not make the model that the config describes.
void require_whole_model(const Context& context, const Input& input);

}  // namespace shardwright
