#include "cost/habits.hpp"

#include <array>

namespace shardwright::cost {

std::span<const Constant> constants() {
  using enum Constant::Evidence;
  using enum Constant::Domain;
  static constexpr auto all = std::to_array<Constant>({
      {"weight_bytes", &Habits::weight_bytes},
      {"gradient_bytes", &Habits::gradient_bytes},
      {"optimizer_bytes", &Habits::optimizer_bytes},
      {"reduced_bytes", &Habits::reduced_bytes},
      {"score_bytes", &Habits::score_bytes},
      {"selective_share", &Habits::selective_share, none, share},
      {"usual_rounds", &Habits::usual_rounds},
      {"usual_chunks", &Habits::usual_chunks},
      {"fuses_pointwise", &Habits::fuses_pointwise, none, toggle},
      {"deals_by_work", &Habits::deals_by_work, none, toggle},
      {"stays_gathered", &Habits::stays_gathered, none, toggle},
      {"weighs_inside_experts", &Habits::weighs_inside_experts, none, toggle},
      {"sends_once_to_a_node", &Habits::sends_once_to_a_node, none, toggle},
      {"activation_scale", &Habits::activation_scale, memory, positive, 0.2},
      {"logit_bytes", &Habits::logit_bytes, memory, positive, 0.6},
      {"scratch_bytes", &Habits::scratch_bytes, memory, positive, 0.6},
      {"fragmentation", &Habits::fragmentation, memory, positive, 0.6},
      {"context_gib", &Habits::context_gib, memory, positive, 0.3},
      {"matmul_efficiency", &Habits::matmul_efficiency, time, positive, 0.12},
      {"attention_efficiency", &Habits::attention_efficiency, time, share, 0.7},
      {"fp8_efficiency", &Habits::fp8_efficiency, time, share, 0.7},
      {"expert_efficiency", &Habits::expert_efficiency, time, share, 1},
      {"matmul_passes", &Habits::matmul_passes, time, positive, 0.6},
      {"cast_passes", &Habits::cast_passes, time, positive, 0.7},
      {"pointwise_passes", &Habits::pointwise_passes, time, positive, 0.5},
      {"score_passes", &Habits::score_passes, time, positive, 0.4},
      {"loss_passes", &Habits::loss_passes, time, positive, 0.6},
      {"optimizer_passes", &Habits::optimizer_passes, time, positive, 0.6},
      {"launch_us", &Habits::launch_us, time, positive, 0.6},
      {"routing_us", &Habits::routing_us, time, positive, 0.8},
      {"nvlink_efficiency", &Habits::nvlink_efficiency, time, share, 0.7},
      {"network_efficiency", &Habits::network_efficiency, time, share, 1},
      {"card_pooling", &Habits::card_pooling, time, share, 1.2},
      {"all_to_all_efficiency", &Habits::all_to_all_efficiency, time, share, 1},
      {"latency_us", &Habits::latency_us, time, positive, 0.8},
      {"gather_calls", &Habits::gather_calls, time, positive, 0.8},
      {"send_us", &Habits::send_us, time, positive, 1},
      {"tp_hidden", &Habits::tp_hidden, time, share, 1.5},
      {"cp_hidden", &Habits::cp_hidden, time, share, 1.5},
      {"ep_hidden", &Habits::ep_hidden, time, share, 1.5},
      {"dp_hidden", &Habits::dp_hidden, time, share, 1.5},
      {"gather_hidden", &Habits::gather_hidden, time, share, 1.5},
      {"jitter", &Habits::jitter, time, positive, 0.8},
  });
  return all;
}

}  // namespace shardwright::cost
