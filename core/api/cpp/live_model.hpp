// A model that a framework holds in memory, cut as a job says. The host sees its names, shapes and config, and none of
// its values.
#pragma once

#include "api/cpp/standing_job.hpp"
#include "job/input.hpp"

namespace shardwright {

class LiveModel : private StandingJob {
 public:
  /// `held` has a `name` for messages, a `config` or null, and `tensors`: by name, each one's `dtype` and `shape`.
  LiveModel(const Host& host, const Job& job, const Data& held);

  /// Its config, and its tensors' headers.
  const StateDict& held() const { return input_.state(); }
  /// The job's settings, the plan, the modules that have a kind, and the family's table `live`.
  Data description() const;
  /// A `program` with its `calls` and `gradients`. The request has a `mesh`, and perhaps `sequence_parallel`; and for
  /// one module alone, its `path` and the `shape` and `dtype` of its input.
  Data traced(const Data& request) const;

 private:
  Input input_;
  Model model_;
  Plan plan_;
};

/// For each rank of `mesh`, what it holds of a tensor of `shape` that lies as `spec`.
Data regions_for(const Data& request);

}  // namespace shardwright
