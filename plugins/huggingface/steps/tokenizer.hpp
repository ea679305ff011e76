// The little that a conversion must know of the tokenizer among a state dict's files.
#pragma once

#include <shardwright/state_dict.hpp>

namespace shardwright::huggingface {

/// One more than its highest id; 0 if no file tells.
std::int64_t token_count(const StateDict& state);

/// The text of the token that ends a sequence; empty if no file tells.
std::string end_token(const StateDict& state);
std::string pad_token(const StateDict& state);

std::optional<std::int64_t> token_id(const StateDict& state, const std::string& token);

bool has_chat_template(const StateDict& state);

}  // namespace shardwright::huggingface
