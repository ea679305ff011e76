// What trainers leave beside a model, known by its name: steps, state and logs.
#pragma once

#include <cstdint>
#include <optional>
#include <shardwright/location.hpp>
#include <string>

namespace shardwright::huggingface {

/// False for a place that may not be examined.
bool is_directory_quietly(const Location& path);

/// The number that ends a name such as iter_0001000, step-20, epoch_3.pt or 500.
std::optional<std::int64_t> step_in(const Location& path);

/// What the names of one run's steps have in common: all but their digits.
std::string series_of(const Location& step);

/// 2 for a name such as `final` or `model_final.pt`, 1 for one such as `last.ckpt` or Lightning's `last-v1.ckpt`, and
/// else 0.
int finality_of(const Location& path);

/// The small file in which a trainer names its last complete save.
bool is_tracker(const Location& path);

/// A file or folder with the state of an optimizer, a scheduler, a data loader or a random generator.
bool is_trainer_state(const Location& path);

/// A file that records how a run went, or helps to resume it.
bool is_bookkeeping(const Location& path);

/// A folder that is called what people call their data, logs, steps and exports. A word in a config or in code may
/// match such a name by chance.
bool is_working_folder(const Location& path);

}  // namespace shardwright::huggingface
