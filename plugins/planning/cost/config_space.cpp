#include "cost/config_space.hpp"

#include "cost/balancing.hpp"

namespace shardwright::cost {
namespace {

using Sizes = std::vector<std::int64_t>;

/// Ascending. A pin stands alone, whatever `most` is.
Sizes divisors(std::int64_t number, std::int64_t most, const Data& pin) {
  if (!pin.is_null()) return number % pin.as_int() == 0 ? Sizes{pin.as_int()} : Sizes{};
  Sizes found;
  for (std::int64_t low = 1; low * low <= number; ++low) {
    if (number % low != 0) continue;
    found.push_back(low);
    if (low * low != number) found.push_back(number / low);
  }
  std::erase_if(found, [&](std::int64_t size) { return size > most; });
  std::ranges::sort(found);
  return found;
}

class Walk {
 public:
  Walk(const ConfigSpace& space, Estimator& estimator, const std::function<bool(const ParallelConfig&)>& visit)
      : space_(space),
        constraints_(space.constraints),
        training_(space.training),
        model_(estimator.model()),
        visit_(visit),
        blocks_(std::ssize(model_.blocks())),
        has_experts_(model_.totals(training_.seq).has_experts),
        zeros_(!constraints_.zero.is_null()   ? Sizes{zero_from(constraints_.zero)}
               : !constraints_.fsdp.is_null() ? Sizes{3}
                                              : Sizes{1, 0, 2, 3}),
        kinds_(constraints_.recompute.is_null() ? estimated_kinds
                                                : std::vector{recompute_from(constraints_.recompute)}) {}

  std::int64_t meshes(std::int64_t gpus) {
    ParallelConfig layout;
    for (const std::int64_t tp : divisors(gpus, max_searched_group, constraints_.tp)) {
      for (const std::int64_t cp : divisors(gpus / tp, max_searched_group, constraints_.cp)) {
        // Each rank takes two stretches of the sequence, an early and a late one, to even out a causal mask.
        if (cp > 1 && constraints_.cp.is_null() && training_.seq % (2 * cp) != 0) continue;
        for (const std::int64_t pp :
             divisors(gpus / tp / cp, std::min(blocks_, pipeline::max_stages), constraints_.pp)) {
          layout = {.tp = tp, .pp = pp, .dp = gpus / tp / cp / pp, .cp = cp};
          if (takes_dp(layout)) cuts(layout);
        }
      }
    }
    return pruned_;
  }

 private:
  bool takes_dp(ParallelConfig& layout) const {
    const std::int64_t fsdp = constraints_.fsdp.is_null() ? 1 : constraints_.fsdp.as_int();
    if (!constraints_.fsdp.is_null()) layout.replicas = layout.dp / fsdp;
    return training_.global_batch % layout.dp == 0 &&
           (constraints_.dp.is_null() ? layout.dp % fsdp == 0 : layout.dp == fsdp * constraints_.dp.as_int());
  }

  void cuts(ParallelConfig layout) {
    const std::int64_t ranks = layout.dp * layout.tp;
    for (const std::int64_t ep : divisors(ranks, has_experts_ ? ranks : 1, constraints_.ep)) {
      layout.ep = ep;
      if (!layout.deals_experts_evenly()) continue;
      for (const bool cuts_sequence : {true, false}) {
        if (stopped_) return;
        layout.sequence_parallel = cuts_sequence && layout.tp > 1;
        if (constraints_.sequence_parallel.is_null()
                ? cuts_sequence && (layout.tp == 1 || training_.seq % (layout.tp * layout.cp) != 0)
                : cuts_sequence != constraints_.sequence_parallel.as_bool())
          continue;
        const Workload* workload = model_.workload_if_feasible(layout, training_.seq);
        const bool is_pinned = !constraints_.tp.is_null() && (ep == 1 || !constraints_.ep.is_null());
        if (workload != nullptr && (workload->is_even || is_pinned)) steps(layout, *workload);
      }
    }
  }

  bool must_overflow(const ParallelConfig& layout, const Workload& workload) const {
    const Pricing pricing(training_, layout);
    std::vector<double> resident;
    for (const Segment& segment : workload.segments) {
      const Price price = pricing.price(segment, Recompute::full, true);
      resident.push_back(price.resident_bytes());
    }
    double all = 0;
    for (const std::size_t segment : model_.blocks()) all += resident[segment];
    return all / static_cast<double>(layout.pp) > training_.gpu.memory_bytes;
  }

  void steps(ParallelConfig layout, const Workload& workload) {
    const std::int64_t sequences = training_.global_batch / layout.dp;
    const Sizes micro_batches = divisors(sequences, sequences, constraints_.micro_batch);
    const bool is_free = constraints_.vpp.is_null();
    const std::int64_t most_cells = is_free ? blocks_ : blocks_ + pipeline::end_cells;
    const std::int64_t most_chunks = layout.pp == 1 ? 1 : std::min(most_cells / layout.pp, pipeline::max_chunks);
    for (const std::int64_t zero : zeros_) {
      // With no replica to share with, all stages of ZeRO are one.
      if (zero != zeros_.front() && layout.dp * layout.cp == 1 && !space_.allows) continue;
      layout.zero = zero;
      const bool is_hopeless = space_.prunes && must_overflow(layout, workload);
      for (const std::int64_t micro_batch : micro_batches) {
        layout.micro_batch = micro_batch;
        for (layout.vpp = is_free ? 1 : constraints_.vpp.as_int(); layout.vpp <= most_chunks; ++layout.vpp) {
          if (is_free && layout.vpp > 1 && sequences / micro_batch % layout.pp != 0) break;
          for (const Recompute kind : kinds_) {
            layout.recompute = kind;
            if (stopped_ || (space_.allows && !space_.allows(layout, training_, workload))) continue;
            pruned_ += is_hopeless ? 1 : 0;
            stopped_ = !is_hopeless && !visit_(layout);
          }
          if (!is_free) break;
        }
      }
    }
  }

  const ConfigSpace& space_;
  const Constraints& constraints_;
  const Training& training_;
  TracedModel& model_;
  const std::function<bool(const ParallelConfig&)>& visit_;
  std::int64_t blocks_;
  bool has_experts_;
  /// In these lists and in the loops, the first wins a tie.
  Sizes zeros_;
  std::vector<Recompute> kinds_;
  std::int64_t pruned_ = 0;
  bool stopped_ = false;
};

}  // namespace

std::int64_t ConfigSpace::for_each(Estimator& estimator, std::int64_t gpus,
                                   const std::function<bool(const ParallelConfig&)>& visit) const {
  return Walk(*this, estimator, visit).meshes(gpus);
}

}  // namespace shardwright::cost
