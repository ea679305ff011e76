// The parts of `estimate` and `search`.
#pragma once

#include <shardwright/open_model.hpp>

#include "commands.hpp"
#include "cost/search.hpp"
#include "cost/trainer.hpp"
#include "report/page.hpp"

namespace shardwright {

inline constexpr std::int64_t default_seq = 4096;

/// Throws unless a config and a family say what the model computes.
void require_estimable(const OpenModel& input);
/// The job's GPU, with the memory that the job gives it.
cost::Gpu gpu_of(const Data& settings);
cost::Trainer trainer_of(const Data& settings, const char* otherwise);
cost::Constraints constraints_of(const Data& settings);
/// The job's settings, with the mesh and the patterns that cut the weights as `layout` does.
Data settings_for(const Session& session, const ParallelConfig& layout);

/// A model to be trained, as the job describes it.
struct TrainingJob {
  /// `global_batch` serves if the job has none.
  TrainingJob(const Session& session, const char* usual_trainer, const Data& global_batch);

  std::shared_ptr<const OpenModel> input;
  cost::Trainer trainer;
  cost::Training training;
  cost::Schedules schedules;
  cost::Estimator estimator;
};

/// Such as "llama on 64 × H100-80GB, 128 × 8,192 tokens a step, bf16, megatron-bridge".
std::string title_of(const TrainingJob& job, std::int64_t gpus);
Data estimate_data(TrainingJob& job, const cost::Candidate& candidate);
/// These take what estimate_data() gave.
std::string estimate_text(const cost::Candidate& candidate, const Data& data);
std::string summary_of(const Data& data);
/// What `plan --json` prints for these settings, without its notes.
Data plan_of(const Session& session, Data settings);
/// Memory by stage, time, the timeline and the tensors' cuts.
void add_estimate(report::Page& page, const Session& session, TrainingJob& job, const cost::Candidate& candidate);

Result estimate_serving(const Session& session);
Result estimate_table(const Session& session);
Result calibrate_trainer(const Session& session);

}  // namespace shardwright
