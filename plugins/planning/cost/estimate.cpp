#include "cost/estimate.hpp"

namespace shardwright::cost {
namespace {

StageMemory memory_of(const StageLoads::Stage& stage, const std::vector<Price>& prices, const TrainerProfile& profile) {
  StageMemory memory;
  double working = 0;
  for (std::size_t p = 0; p < prices.size(); ++p) {
    const double count = stage.held[p];
    if (count == 0) continue;
    const Price& price = prices[p];
    memory.weights += count * price.weight_bytes;
    memory.gradients += count * price.gradient_bytes;
    memory.optimizer += count * price.optimizer_bytes;
    memory.logits += price.logit_bytes;
    working = std::max(working, price.working_bytes);
    if (p >= 2) memory.buffers = std::max(memory.buffers, price.buffer_bytes);
  }
  for (const StageLoads::Counts& live : stage.peaks)
    memory.activations = std::max(memory.activations, sum_over(live, prices, &Price::activation_bytes));
  // Blocks take turns with one set of buffers, and start their backward passes once the logits are gone.
  memory.buffers += stage.held[1] * prices[1].buffer_bytes + std::max(0.0, working - memory.logits);
  memory.overhead =
      profile.context_gib * gib + profile.fragmentation * (memory.activations + memory.logits + memory.buffers);
  return memory;
}

void add_time(const Case& one, const Training& training, Estimate& estimate) {
  const std::vector<Price>& prices = estimate.prices;
  const auto batches = static_cast<double>(one.layout.micro_batches(training.global_batch));
  const double sends_s = 2 * static_cast<double>(one.layout.vpp) * estimate.send_s;
  const StageLoads::Counts* busiest = &one.loads->stages.front().held;
  double busiest_s = 0;
  double lead_s = 0;
  double sums_s = 0;
  StepTime time;
  estimate.pipeline_s = 0;
  for (std::size_t s = 0; s < one.loads->stages.size(); ++s) {
    const StageLoads::Counts& held = one.loads->stages[s].held;
    const double forward_s = sum_over(held, prices, &Price::forward_s);
    const double backward_s = sum_over(held, prices, &Price::backward_s);
    const double round_s = forward_s + backward_s;
    if (round_s > busiest_s) {
      busiest = &held;
      busiest_s = round_s;
    }
    // A stage waits for the first micro-batch to reach it, and the step for the last one to get back.
    estimate.pipeline_s = std::max(estimate.pipeline_s, lead_s + batches * (round_s + sends_s));
    const auto in_first_cell = [&](double Price::*figure) { return sum_over(one.loads->cells[s], prices, figure); };
    lead_s += (one.layout.vpp == 1 ? round_s : in_first_cell(&Price::forward_s) + in_first_cell(&Price::backward_s)) +
              2 * estimate.send_s;
    // Only the last backward pass can hide the gradients' transfer, and only the first forward one the weights'.
    time.dp = std::max(
        time.dp, exposed_s(sum_over(held, prices, &Price::reduce_s), training.profile.dp_hidden, backward_s) +
                     exposed_s(sum_over(held, prices, &Price::gather_s), training.profile.gather_hidden, forward_s));
    time.optimizer = std::max(time.optimizer, sum_over(held, prices, &Price::optimizer_s));
    sums_s = std::max(sums_s, sum_over(held, prices, &Price::sum_s));
  }
  const auto spent = [&](double Price::*figure) { return batches * sum_over(*busiest, prices, figure); };
  time.tp = spent(&Price::tp_s);
  time.cp = spent(&Price::cp_s);
  time.ep = spent(&Price::ep_s);
  time.pp = batches * sends_s;
  time.compute = batches * busiest_s - time.tp - time.cp - time.ep - spent(&Price::dp_s);
  time.bubble = std::max(0.0, estimate.pipeline_s - batches * busiest_s - time.pp);
  time.tp += sums_s;
  time.dp += spent(&Price::dp_s);
  // All wait for the slowest replica, and the largest of n normal draws lies about √(2 ln n) deviations out.
  time.dp += training.profile.jitter * std::sqrt(2 * std::log(static_cast<double>(one.layout.dp))) * time.compute;
  estimate.time = time;
}

}  // namespace

std::string_view name_of(Verdict verdict) {
  return verdict == Verdict::fits ? "fits" : verdict == Verdict::tight ? "tight" : "does not fit";
}

Verdict verdict_on(double needed_bytes, const Gpu& gpu) {
  if (needed_bytes > gpu.memory_bytes) return Verdict::overflows;
  return needed_bytes > comfortable_share * gpu.memory_bytes ? Verdict::tight : Verdict::fits;
}

double Estimate::allocated() const { return std::ranges::max(stages, {}, &StageMemory::allocated).allocated(); }

void estimate_quickly(const Case& one, const Training& training, Estimate& estimate) {
  const Pricing pricing(training, one.layout);
  const std::vector<Segment>& segments = one.workload->segments;
  estimate.prices.clear();
  for (const auto& [segment, recompute] : one.loads->pieces)
    estimate.prices.push_back(pricing.price(segments[segment], recompute, estimate.prices.size() >= 2));
  if (one.layout.pp == 1) {
    // A tied table is there once.
    const Price twice = pricing.price_of_state(one.workload->tied_parameters);
    for (double Price::*figure : {&Price::weight_bytes, &Price::gradient_bytes, &Price::optimizer_bytes,
                                  &Price::reduce_s, &Price::gather_s, &Price::optimizer_s})
      estimate.prices[0].*figure -= twice.*figure;
  }
  estimate.send_s = pricing.send_s(segments[1]);

  estimate.stages.clear();
  for (const StageLoads::Stage& stage : one.loads->stages)
    estimate.stages.push_back(memory_of(stage, estimate.prices, training.profile));
  estimate.fullest = std::ranges::max_element(estimate.stages, {}, &StageMemory::needed) - estimate.stages.begin();
  estimate.verdict = verdict_on(estimate.peak().needed(), training.gpu);
  add_time(one, training, estimate);
  estimate.time.pp += pricing.tie_s(one.workload->tied_parameters);
}

}  // namespace shardwright::cost
