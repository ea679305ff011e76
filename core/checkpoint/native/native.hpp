// The format that `split` writes by default. It uses the same interface as a plugin's.
#pragma once

#include <shardwright/registry.hpp>
#include <shardwright/training_state.hpp>

namespace shardwright {

inline constexpr const char* native_format = "native";

void register_native_format(Registry& registry);

/// It cannot nest, so it keeps the entries of a training state in its metadata.
void record_entries(Checkpoint& output);
/// Gives a checkpoint the entries that were recorded, if any were. The state has no items yet.
TrainingState restore_entries(Checkpoint& checkpoint);

}  // namespace shardwright
