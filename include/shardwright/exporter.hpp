// A trainer that `balance` and `search` can export to: which layouts it can run, and its settings for one.
//
//   SHARDWRIGHT_PLUGIN("my_trainer", registry) { registry.add<MyTrainer>("my_trainer"); }
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <shardwright/data.hpp>
#include <shardwright/extension.hpp>
#include <shardwright/recompute.hpp>
#include <shardwright/schedule.hpp>
#include <string>
#include <vector>

namespace shardwright {

/// One way to spread training over GPUs.
struct ParallelConfig {
  std::int64_t tp = 1;
  std::int64_t pp = 1;
  std::int64_t vpp = 1;
  std::int64_t dp = 1;
  std::int64_t cp = 1;
  /// It reuses the ranks of dp, then of tp.
  std::int64_t ep = 1;
  bool sequence_parallel = false;
  std::int64_t zero = 1;
  /// The ranks of dp form this many groups, and ZeRO cuts within each.
  std::int64_t replicas = 1;
  std::int64_t micro_batch = 1;
  Recompute recompute = Recompute::none;

  std::int64_t gpus() const { return tp * pp * dp * cp; }
  std::int64_t micro_batches(std::int64_t global_batch) const { return global_batch / (dp * micro_batch); }
  /// The part of ep that lies along dp.
  std::int64_t ep_over_dp() const { return ep < dp ? ep : dp; }
  /// How many ranks share one expert.
  std::int64_t expert_tp() const { return tp * ep_over_dp() / ep; }
  bool deals_experts_evenly() const { return dp % ep == 0 || (ep % dp == 0 && dp * tp % ep == 0); }

  auto operator<=>(const ParallelConfig&) const = default;
};

/// A run that `search` considers.
struct TrainingRun {
  ParallelConfig config;
  std::int64_t seq = 0;
  std::int64_t global_batch = 0;
  bool fp8 = false;
  /// Attention stores its scores, instead of being one fused kernel.
  bool plain_attention = false;

  // What the config makes of the model.
  bool cuts_evenly = true;
  /// There are fewer KV heads, or the like, than tp ranks.
  bool repeats_heads = false;
  bool has_experts = false;
  bool has_ties = false;

  // What the estimate took the trainer to do. Its settings should switch these on.
  bool overlaps_tp = false;
  bool overlaps_gradients = false;
  bool overlaps_gathers = false;
  bool compiles = false;

  std::int64_t micro_batches() const { return config.micro_batches(global_batch); }
};

struct Pipeline {
  std::string schedule;
  PipelineShape shape;
  std::int64_t layers = 0;
  /// Cell k lies on stage k % stages. In a V it does not.
  bool loops = true;
};

/// Whether a cell's layer at `position` may be of `kind`, after one of kind `before` (`full` for the first).
/// An empty rule allows everything.
using RecomputeRule = std::function<bool(int position, Recompute before, Recompute kind)>;

/// Every layer is of this kind.
inline RecomputeRule throughout(Recompute only) {
  return [only](int /*position*/, Recompute /*before*/, Recompute kind) { return kind == only; };
}

/// What was chosen.
struct Launch {
  Pipeline pipeline;
  /// For each cell in running order, how each of its layers is recomputed. Of like layers, the most recomputed lead.
  std::vector<std::vector<Recompute>> cells;
  /// Empty from `balance`, which chooses only the pipeline.
  std::optional<TrainingRun> run{};
  /// The settings of a job that would cut the model's weights in this way.
  Data job{};
};

struct Export {
  /// Ready to paste or to save.
  std::string text;
  /// The same for programs, in `balance --json`. May be null.
  Data data{};
};

class SHARDWRIGHT_API Exporter : public Extension {
 public:
  static constexpr std::string_view category = "exporter";
  ~Exporter() override;

  /// The trainer's profile to estimate with, unless the user names one. Empty for the default.
  virtual std::string profile() const { return {}; }
  /// `search` keeps to the runs that pass. It asks about thousands.
  virtual bool can_run(const TrainingRun& /*run*/) const { return true; }
  /// The balancer keeps to plans whose cells all obey one and the same of these. Throws if the trainer cannot run the
  /// schedule.
  virtual std::vector<RecomputeRule> recompute_rules(const Pipeline& /*pipeline*/) const { return {RecomputeRule()}; }
  virtual Export write(const Launch& launch) const = 0;
};

}  // namespace shardwright
