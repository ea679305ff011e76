// Memory for each stage and the time of a step, from the prices of the segments and the loads of the stages.
#pragma once

#include <array>

#include "cost/pricing.hpp"
#include "cost/stage_loads.hpp"

namespace shardwright::cost {

/// A layout that needs more than this share of the memory is tight.
inline constexpr double comfortable_share = 0.95;

enum class Verdict : std::uint8_t { fits, tight, overflows };
std::string_view name_of(Verdict verdict);
Verdict verdict_on(double needed_bytes, const Gpu& gpu);

/// In bytes, at the stage's peak.
struct StageMemory {
  double weights = 0;
  double gradients = 0;
  double optimizer = 0;
  double activations = 0;
  double logits = 0;
  double buffers = 0;
  /// What the allocator holds unused, the driver's context and the communication library's buffers.
  double overhead = 0;

  double allocated() const { return weights + gradients + optimizer + activations + logits + buffers; }
  double needed() const { return allocated() + overhead; }
};

/// In seconds, as the busiest stage spends them. Transfers count only as far as nothing hides them.
struct StepTime {
  double compute = 0;
  double tp = 0;
  double cp = 0;
  double ep = 0;
  double pp = 0;
  double dp = 0;
  double bubble = 0;
  double optimizer = 0;

  double total() const { return compute + tp + cp + ep + pp + dp + bubble + optimizer; }
};

template <class Sums>
using NamedPart = std::pair<std::string_view, double Sums::*>;
inline constexpr auto memory_parts = std::to_array<NamedPart<StageMemory>>({{"weights", &StageMemory::weights},
                                                                            {"gradients", &StageMemory::gradients},
                                                                            {"optimizer", &StageMemory::optimizer},
                                                                            {"activations", &StageMemory::activations},
                                                                            {"logits", &StageMemory::logits},
                                                                            {"buffers", &StageMemory::buffers},
                                                                            {"overhead", &StageMemory::overhead}});
inline constexpr auto time_parts = std::to_array<NamedPart<StepTime>>({{"compute", &StepTime::compute},
                                                                       {"tp", &StepTime::tp},
                                                                       {"cp", &StepTime::cp},
                                                                       {"ep", &StepTime::ep},
                                                                       {"pp", &StepTime::pp},
                                                                       {"dp", &StepTime::dp},
                                                                       {"bubble", &StepTime::bubble},
                                                                       {"optimizer", &StepTime::optimizer}});

/// A layout, with all about it that holds for any GPU and any trainer's constants. The Estimator owns what it points
/// to.
struct Case {
  ParallelConfig layout;
  const Workload* workload = nullptr;
  const StageLoads* loads = nullptr;
};

struct Estimate {
  std::vector<StageMemory> stages;
  std::size_t fullest = 0;
  Verdict verdict = Verdict::overflows;
  StepTime time;

  /// One for each piece of the loads.
  std::vector<Price> prices;
  /// Added to each pass of each cell.
  double send_s = 0;
  /// From the first forward pass to the last backward one.
  double pipeline_s = 0;

  const StageMemory& peak() const { return stages[fullest]; }
  /// The most that any stage allocates, as a framework reports it.
  double allocated() const;
};

/// The memory is final. The bubble is the least that any schedule could have, so the time is a lower bound on the
/// simulated one, and equal to it if the cells are equal. `estimate` is reused, so that this need not allocate.
void estimate_quickly(const Case& one, const Training& training, Estimate& estimate);

/// Every piece's price that `counts` has, added up.
inline double sum_over(const StageLoads::Counts& counts, const std::vector<Price>& prices, double Price::*figure) {
  double sum = 0;
  for (std::size_t p = 0; p < counts.size(); ++p) sum += counts[p] * prices[p].*figure;
  return sum;
}

}  // namespace shardwright::cost
