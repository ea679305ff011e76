// What is to be trained on what, and one way to spread it over the GPUs.
#pragma once

#include <shardwright/data.hpp>
#include <shardwright/exporter.hpp>
#include <string>

#include "cost/gpu.hpp"
#include "cost/trainer_profile.hpp"

namespace shardwright::cost {

inline constexpr std::int64_t max_gpus = 1 << 20;
inline constexpr std::int64_t max_cp = 1 << 12;
inline constexpr std::int64_t max_seq = 1 << 24;
inline constexpr std::int64_t max_global_batch = 1 << 24;

/// All that a search leaves as it is.
struct Training {
  Gpu gpu;
  TrainerProfile profile;
  std::int64_t seq = 0;
  std::int64_t global_batch = 0;
  bool fp8 = false;
  bool plain_attention = false;
};

/// The choices that a user made. Each value knows where it was typed, and null leaves the choice open.
struct Constraints {
  Data gpus{}, tp{}, pp{}, vpp{}, dp{}, fsdp{}, cp{}, ep{}, sequence_parallel{}, zero{}, micro_batch{}, recompute{};
};

/// The pinned choices, and the defaults for the rest. dp takes the GPUs that are left. Throws if they do not add up.
ParallelConfig layout_from(const Constraints& constraints);
/// Throws if the batch does not divide, or the GPU cannot do it. `where` is the place of the global batch.
void require_trainable(const ParallelConfig& layout, const Training& training, const std::string& where);

/// Each of these reads a word in any letter case, and throws with the words that there are.
Recompute recompute_from(const Data& word);
std::int64_t zero_from(const Data& level);
/// The settings may be null, for the defaults, except `seq` and `global_batch`.
Training training_from(Gpu gpu, const TrainerProfile& profile, const Data& seq, const Data& global_batch,
                       const Data& precision, const Data& attention);
bool is_fp8(const Data& precision);
std::int64_t seq_from(const Data& tokens);

/// none, selective or full.
std::string_view word_for(Recompute kind);
/// Such as "tp 8 × pp 4 × dp 2, sequence parallel, ZeRO 1, micro-batch 1".
std::string to_string(const ParallelConfig& layout);
/// The keys are the columns of a table of runs.
Data to_data(const ParallelConfig& layout);

}  // namespace shardwright::cost
