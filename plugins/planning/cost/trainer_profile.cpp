#include "cost/trainer_profile.hpp"

#include <array>

namespace shardwright::cost {

std::span<const Constant> constants() {
  using enum Constant::Evidence;
  using enum Constant::Domain;
  static constexpr auto all = std::to_array<Constant>({
      {"weight_bytes", &TrainerProfile::weight_bytes},
      {"gradient_bytes", &TrainerProfile::gradient_bytes},
      {"optimizer_bytes", &TrainerProfile::optimizer_bytes},
      {"reduced_bytes", &TrainerProfile::reduced_bytes},
      {"score_bytes", &TrainerProfile::score_bytes},
      {"selective_share", &TrainerProfile::selective_share, none, share},
      {"usual_rounds", &TrainerProfile::usual_rounds},
      {"usual_chunks", &TrainerProfile::usual_chunks},
      {"fuses_pointwise", &TrainerProfile::fuses_pointwise, none, toggle},
      {"deals_by_work", &TrainerProfile::deals_by_work, none, toggle},
      {"stays_gathered", &TrainerProfile::stays_gathered, none, toggle},
      {"weighs_inside_experts", &TrainerProfile::weighs_inside_experts, none, toggle},
      {"sends_once_to_a_node", &TrainerProfile::sends_once_to_a_node, none, toggle},
      {"activation_scale", &TrainerProfile::activation_scale, memory, positive, 0.2},
      {"logit_bytes", &TrainerProfile::logit_bytes, memory, positive, 0.6},
      {"scratch_bytes", &TrainerProfile::scratch_bytes, memory, positive, 0.6},
      {"fragmentation", &TrainerProfile::fragmentation, memory, positive, 0.6},
      {"context_gib", &TrainerProfile::context_gib, memory, positive, 0.3},
      {"matmul_efficiency", &TrainerProfile::matmul_efficiency, time, positive, 0.12},
      {"attention_efficiency", &TrainerProfile::attention_efficiency, time, share, 0.7},
      {"fp8_efficiency", &TrainerProfile::fp8_efficiency, time, share, 0.7},
      {"expert_efficiency", &TrainerProfile::expert_efficiency, time, share, 1},
      {"matmul_passes", &TrainerProfile::matmul_passes, time, positive, 0.6},
      {"cast_passes", &TrainerProfile::cast_passes, time, positive, 0.7},
      {"pointwise_passes", &TrainerProfile::pointwise_passes, time, positive, 0.5},
      {"score_passes", &TrainerProfile::score_passes, time, positive, 0.4},
      {"loss_passes", &TrainerProfile::loss_passes, time, positive, 0.6},
      {"optimizer_passes", &TrainerProfile::optimizer_passes, time, positive, 0.6},
      {"launch_us", &TrainerProfile::launch_us, time, positive, 0.6},
      {"routing_us", &TrainerProfile::routing_us, time, positive, 0.8},
      {"nvlink_efficiency", &TrainerProfile::nvlink_efficiency, time, share, 0.7},
      {"network_efficiency", &TrainerProfile::network_efficiency, time, share, 1},
      {"card_pooling", &TrainerProfile::card_pooling, time, share, 1.2},
      {"all_to_all_efficiency", &TrainerProfile::all_to_all_efficiency, time, share, 1},
      {"latency_us", &TrainerProfile::latency_us, time, positive, 0.8},
      {"gather_calls", &TrainerProfile::gather_calls, time, positive, 0.8},
      {"send_us", &TrainerProfile::send_us, time, positive, 1},
      {"tp_hidden", &TrainerProfile::tp_hidden, time, share, 1.5},
      {"cp_hidden", &TrainerProfile::cp_hidden, time, share, 1.5},
      {"ep_hidden", &TrainerProfile::ep_hidden, time, share, 1.5},
      {"dp_hidden", &TrainerProfile::dp_hidden, time, share, 1.5},
      {"gather_hidden", &TrainerProfile::gather_hidden, time, share, 1.5},
      {"jitter", &TrainerProfile::jitter, time, positive, 0.8},
  });
  return all;
}

}  // namespace shardwright::cost
