// The keys of a config that only describe the tensors beside it. A loader trusts them, so they follow the tensors.
#pragma once

#include <shardwright/config.hpp>
#include <shardwright/registry.hpp>
#include <shardwright/state_dict.hpp>

namespace shardwright::huggingface {

inline constexpr const char* quantisation_key = "quantization_config";

bool is_dtype_key(std::string_view key);

/// A config that names no dtype gets one only if `is_due`.
void describe_dtype(StateDict& state, DType dtype, bool is_due);

/// For weights that are plain.
void forget_quantisation(StateDict& state, const Registry& registry);

/// The matrix with a row for each of a task's labels; null if there is none.
const StateDict::Tensor* task_head(const StateDict& state);

/// Whether a trainer's own config may still name the class of the model that the run started from. One that names a
/// task's class, or a class of the user's own, was written for these tensors.
bool may_be_stale(const Data& config);

/// For a language model's config beside a checkpoint that has a classifier in place of the head. `task` is the end of
/// the name of its class, such as "ForTokenClassification"; without it, the tensors tell.
void describe_task(StateDict& state, const Vocabulary& vocabulary, const std::string& task = {});

}  // namespace shardwright::huggingface
