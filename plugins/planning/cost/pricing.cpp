#include "cost/pricing.hpp"

#include <array>

namespace shardwright::cost {
namespace {

/// Of activations, and of weights as they are computed with.
constexpr double element_bytes = 2;
/// A fused kernel makes the scores again, which is one product more than the usual four.
constexpr double fused_attention_backward = 2.5;

/// The larger of the two, rounded off: near the balance, each sometimes waits for the other.
double slower_of(double a, double b) {
  const double squares = a * a * a * a + b * b * b * b;
  return std::sqrt(std::sqrt(squares));
}

std::int64_t sharing_ranks(const ParallelConfig& layout, std::int64_t ep) {
  return std::max<std::int64_t>(1, layout.dp * layout.cp / layout.replicas / ep);
}

}  // namespace

Pricing::Holders::Holders(const Training& training, const ParallelConfig& layout, std::int64_t ep)
    : shards(static_cast<double>(sharing_ranks(layout, ep))),
      sharing(training, sharing_ranks(layout, ep), layout.tp * ep),
      replicas(training, layout.dp * layout.cp / ep / sharing_ranks(layout, ep),
               layout.tp * ep * sharing_ranks(layout, ep)) {}

Pricing::Pricing(const Training& training, const ParallelConfig& layout)
    : training_(training),
      layout_(layout),
      batch_(static_cast<double>(layout.micro_batch)),
      zero_(layout.pp > 1 && training.profile.stays_gathered > 0 ? std::min<std::int64_t>(layout.zero, 1)
                                                                 : layout.zero),
      dense_(training, layout, 1),
      experts_(training, layout, layout.ep_over_dp()) {}

Price Pricing::price(const Segment& segment, Recompute recompute, bool is_block) const {
  Price price;
  add_passes(price, segment, recompute, is_block && training_.fp8);
  add_activations(price, segment, recompute, is_block && training_.fp8);
  add_state(price, segment);
  return price;
}

Price Pricing::price_of_state(double parameters) const {
  Segment segment;
  segment.parameters = parameters;
  Price price;
  add_state(price, segment);
  return price;
}

void Pricing::add_passes(Price& price, const Segment& segment, Recompute recompute, bool fp8) const {
  const Gpu& gpu = training_.gpu;
  const TrainerProfile& profile = training_.profile;
  const double s_per_element = element_bytes / gpu.memory_bytes_per_s;
  const double reached = std::min(1.0, gpu.sustained * profile.matmul_efficiency);
  const double bf16_rate = gpu.bf16_flops * reached;
  const double matmul_rate = fp8 ? gpu.fp8_flops * reached * profile.fp8_efficiency : bf16_rate;
  const double fused_rate = gpu.bf16_flops * gpu.sustained * profile.attention_efficiency;

  const double operand_passes = profile.matmul_passes + (fp8 ? profile.cast_passes : 0);
  const double weights_s = segment.matmul_weights * profile.matmul_passes * s_per_element;
  const double flops = segment.matmul_flops + segment.expert_flops * (1 / profile.expert_efficiency - 1);
  const double matmul_s =
      batch_ * (flops / matmul_rate + segment.matmul_elements * operand_passes * s_per_element) + weights_s;
  const double attention_s =
      batch_ * (training_.plain_attention
                    ? segment.attention_flops / bf16_rate + segment.scores * profile.score_passes * s_per_element
                    : segment.attention_flops / fused_rate);
  const double pointwise =
      std::max(0.0, segment.pointwise_elements - profile.fuses_pointwise * 2 * segment.chained_elements);
  const double pointwise_s =
      batch_ * (pointwise * profile.pointwise_passes + segment.logits * profile.loss_passes) * s_per_element;

  std::array<double, 3> forth_s{};
  std::array<double, 3> back_s{};
  for (const Exchange& exchange : segment.exchanges) {
    const Group group(training_, exchange.ranks, exchange.stride);
    const double copies = profile.sends_once_to_a_node > 0 ? exchange.copies : 1;
    const auto transfer_s = [&](double calls, double elements) {
      const double bytes = batch_ * elements * element_bytes;
      return exchange.is_all_to_all ? group.all_to_all_s(calls, bytes, copies) : group.ring_s(calls, bytes);
    };
    const auto over = static_cast<std::size_t>(exchange.over);
    const double first_s = transfer_s(exchange.forward.calls, exchange.forward.elements);
    const Traffic back{exchange.backward.calls, exchange.backward.elements + exchange.regathered};
    forth_s[over] += first_s;
    back_s[over] += back == exchange.forward ? first_s : transfer_s(back.calls, back.elements);
  }
  // They go in one bucket for all blocks, so their latency does not count.
  for (const Summed& summed : segment.sums)
    price.sum_s += Group(training_, summed.ranks, summed.stride).ring_s(0, 2 * summed.elements * profile.reduced_bytes);

  // The backward pass does each product twice, and adds to the gradients that are kept.
  const bool is_selective = recompute == Recompute::select;
  const double repeated = recompute == Recompute::full ? 1 : is_selective ? profile.selective_share : 0;
  const bool repeats_attention = recompute == Recompute::full || (is_selective && profile.selective_share == 0);
  const double attention_passes =
      (training_.plain_attention ? 2 : fused_attention_backward) + (repeats_attention ? 1 : 0);
  double forward_s = matmul_s + attention_s + pointwise_s;
  double backward_s = (2 + repeated) * (matmul_s + pointwise_s) + attention_passes * attention_s +
                      weights_s * std::max(0.0, profile.gradient_bytes - element_bytes);
  const auto wait_for = [&](Exchange::Over axis, double hidden_share, double work_s) {
    const auto over = static_cast<std::size_t>(axis);
    const double first_s = exposed_s(forth_s[over], hidden_share, work_s);
    const double then_s = repeated * first_s + exposed_s(back_s[over], hidden_share, 2 * work_s);
    forward_s += first_s;
    backward_s += then_s;
    return first_s + then_s;
  };
  price.tp_s = wait_for(Exchange::Over::tp, profile.tp_hidden, matmul_s);
  price.cp_s = wait_for(Exchange::Over::cp, profile.cp_hidden, attention_s);
  price.ep_s = wait_for(Exchange::Over::ep, profile.ep_hidden, matmul_s + attention_s);

  const double host_s =
      (3 + repeated) / 3 * (3 * segment.launches * profile.launch_us + segment.routings * profile.routing_us) * 1e-6;
  const double device_s = forward_s + backward_s;
  const double stretch = device_s > 0 ? slower_of(device_s, host_s) / device_s : 1;
  price.forward_s = stretch * forward_s;
  price.backward_s = stretch * backward_s;
}

void Pricing::add_activations(Price& price, const Segment& segment, Recompute recompute, bool fp8) const {
  const TrainerProfile& profile = training_.profile;
  const double elements = segment.kept - profile.fuses_pointwise * segment.kept_chained -
                          profile.weighs_inside_experts * segment.kept_for_combining -
                          (fp8 ? segment.kept_for_matmuls / 2 : 0);
  const double values = batch_ * elements * element_bytes * profile.activation_scale;
  const double scores = training_.plain_attention ? batch_ * segment.scores * profile.score_bytes : 0;
  price.activation_bytes = values + scores;
  if (recompute == Recompute::select) price.activation_bytes = values * (1 - profile.selective_share);
  if (recompute == Recompute::full) price.activation_bytes = batch_ * segment.input * element_bytes;
  // What was dropped is made again, beside the gradients that go into and come out of the widest op.
  price.working_bytes = std::max(0.0, values + scores - price.activation_bytes);
  if (segment.logits == 0) price.working_bytes += 2 * batch_ * segment.largest_value * element_bytes;
  price.logit_bytes = batch_ * segment.logits * profile.logit_bytes;
}

void Pricing::add_state(Price& price, const Segment& segment) const {
  const TrainerProfile& profile = training_.profile;
  const double calls = layout_.zero == 1 ? profile.gather_calls : 1;
  double gathers_s = 0;
  double scatters_s = 0;
  for (const auto& [parameters, holders] :
       {std::pair(segment.parameters, &dense_), {segment.expert_parameters, &experts_}}) {
    if (parameters == 0) continue;
    const double shard = parameters / holders->shards;
    const auto held_from = [&, all = parameters](std::int64_t level) { return zero_ >= level ? shard : all; };
    price.optimizer_bytes += held_from(1) * profile.optimizer_bytes;
    price.gradient_bytes += held_from(2) * profile.gradient_bytes;
    price.weight_bytes += held_from(3) * profile.weight_bytes;
    price.optimizer_s += held_from(1) * (profile.weight_bytes + profile.gradient_bytes + profile.optimizer_bytes) *
                         profile.optimizer_passes / training_.gpu.memory_bytes_per_s;
    // The block that runs, and the one that is being fetched.
    if (zero_ >= 3 && holders->shards > 1) price.buffer_bytes += 2 * parameters * element_bytes;
    if (zero_ >= 2 && holders->shards > 1) price.buffer_bytes += parameters * profile.reduced_bytes;
    gathers_s += holders->sharing.ring_s(calls, parameters * element_bytes);
    scatters_s += holders->sharing.ring_s(1, parameters * profile.reduced_bytes);
    price.reduce_s += holders->replicas.ring_s(2, 2 * shard * profile.reduced_bytes);
  }
  price.buffer_bytes += segment.parameters * profile.scratch_bytes;
  if (zero_ == 1 || zero_ == 2) price.gather_s = gathers_s;
  if (zero_ < 2) {
    price.reduce_s += (zero_ == 0 ? 2 : 1) * scatters_s;
    return;
  }
  const double each_gather_s = zero_ == 3 ? gathers_s : 0;
  const double before_forward_s = exposed_s(each_gather_s, profile.dp_hidden, price.forward_s);
  const double around_backward_s = exposed_s(each_gather_s + scatters_s, profile.dp_hidden, price.backward_s);
  price.forward_s += before_forward_s;
  price.backward_s += around_backward_s;
  price.dp_s = before_forward_s + around_backward_s;
}

double Pricing::between_stages_s(double bytes) const {
  const Gpu& gpu = training_.gpu;
  const TrainerProfile& profile = training_.profile;
  return bytes / (layout_.gpus() > gpu.per_node ? gpu.network_bytes_per_s * profile.network_efficiency
                                                : gpu.nvlink_bytes_per_s * profile.nvlink_efficiency);
}

double Pricing::send_s(const Segment& block) const {
  if (layout_.pp == 1) return 0;
  // Ranks that hold the same input send a share each.
  const double share = layout_.sequence_parallel ? 1 : 1 / static_cast<double>(layout_.tp);
  return training_.profile.send_us * 1e-6 + between_stages_s(batch_ * block.input * share * element_bytes);
}

double Pricing::tie_s(double parameters) const {
  return layout_.pp == 1 ? 0 : between_stages_s(parameters * training_.profile.reduced_bytes);
}

}  // namespace shardwright::cost
