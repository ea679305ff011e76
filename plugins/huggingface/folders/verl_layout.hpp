// The folders of one of verl's steps. Under FSDP the model's files lie in `actor/` itself. Under Megatron they lie in
// `actor/model/`, or in `actor/` in older versions, as `huggingface/` or `dist_ckpt/`.
#pragma once

#include "descent.hpp"

namespace shardwright::huggingface {

/// The way towards the trained model; its entry is empty if the folder is none of verl's.
Descent verl_descent(const Location& folder, bool is_step);

/// The folder with the config and the tokenizer of Megatron's files; empty for any others.
Location verl_side_folder(const Location& weights);

bool is_verl_critic(const Location& folder);

}  // namespace shardwright::huggingface
