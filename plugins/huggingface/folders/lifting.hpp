// Moves files from a subfolder to the top of a model's folder, which is where transformers and the engines look.
#pragma once

#include <shardwright/format.hpp>

namespace shardwright::huggingface {

/// Makes a sentence-transformers model's first module the folder itself, as that library now saves it. Only if the
/// module is a transformers model, and has no weights among the side files.
void lift_first_module(Checkpoint& checkpoint);

/// Makes the tokenizer in `tokenizer/` the folder's, unless that has one.
void lift_tokenizer(Checkpoint& checkpoint);

}  // namespace shardwright::huggingface
