// The config and the files of a model that is stored as a release is.
#pragma once

#include <shardwright/open_model.hpp>

namespace shardwright::huggingface {

void describe_like(const OpenModel& release, bool takes_predictions, StateDict& output);

/// Whether a key of a config says how many prediction layers there are, or of what kind.
bool is_prediction_key(const Registry& registry, std::string_view key);

/// The key under which `outer` holds a language model's config, if `inner` is such a config alone; else empty.
std::string nesting_key(const Registry& registry, const Data& outer, const Data& inner);

}  // namespace shardwright::huggingface
