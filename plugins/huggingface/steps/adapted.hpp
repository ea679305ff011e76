// Making a base the model that an adapter was trained on, as the training script did after it had loaded it.
#pragma once

#include <shardwright/model_library.hpp>

namespace shardwright::huggingface {

bool is_in_block(const std::string& name);

/// The base's tensors by the names that they have in memory or in other files, where that is another.
std::multimap<std::string, std::string> names_in_memory(const Registry& registry, const StateDict& state);

/// Whole values for the base's tensor `name`, until the adapter is joined.
StateDict::Tensor tensor_from(const Parameter& values, const std::string& name, DType dtype);

/// Gives the base the head of the adapter's task, if it has one that the base lacks.
void adopt_task(const OpenModel& base, const Training& training, StateDict& state);

/// Gives the tensors with a row for each token as many as the adapter's have. Throws where new rows exist nowhere.
void adopt_vocabulary(const OpenModel& base, const Training& training, StateDict& state);

/// Throws if the adapter's tokenizer adds tokens for which the folded model would have no rows.
void require_rows_for_tokens(const OpenModel& base, const OpenModel& adapter);

}  // namespace shardwright::huggingface
