#include "cost/serving.hpp"

#include <algorithm>
#include <cmath>
#include <shardwright/program.hpp>

namespace shardwright::cost {
namespace {

/// Errors in a recurrence add up, so a cache in fp8 leaves its state in 16 bits.
constexpr double state_element_bytes = 2;

/// How many tokens back the remembered value is read, by the first op that scores it or anything made from it.
std::int64_t tokens_kept(const Registry& registry, const Program& program, std::size_t remember, std::int64_t seq) {
  std::vector<bool> is_derived(program.values.size());
  is_derived[program.instructions[remember].outputs[0]] = true;
  for (std::size_t i = remember + 1; i < program.instructions.size(); ++i) {
    const Instruction& reader = program.instructions[i];
    if (std::ranges::none_of(reader.inputs, [&](std::size_t id) { return is_derived[id]; })) continue;
    for (const std::size_t id : reader.outputs) is_derived[id] = true;
    if (reader.kind != Instruction::Kind::op) continue;
    const Cost cost = cost_on(registry, program, reader, 0);
    if (cost.window > 0 || cost.scores > 0) return cost.window > 0 ? std::min(cost.window, seq) : seq;
  }
  return seq;
}

/// The share of the remembered rows that are not empty, as where a group of tokens is pooled into one.
double share_filled(const Registry& registry, const Program& program, std::size_t remember) {
  std::size_t value = program.instructions[remember].inputs[0];
  for (std::size_t i = remember; i-- > 0;) {
    const Instruction& maker = program.instructions[i];
    if (std::ranges::find(maker.outputs, value) == maker.outputs.end()) continue;
    const Cost cost = maker.kind == Instruction::Kind::op ? cost_on(registry, program, maker, 0) : Cost{};
    if (cost.fill || cost.flops > 0 || maker.inputs.empty()) return cost.fill.value_or(1);
    value = maker.inputs[0];
  }
  return 1;
}

}  // namespace

Serving estimate_serving(const Registry& registry, const Model& model, const Plan& plan, const Gpu& gpu,
                         std::int64_t seq, double element_bytes) {
  const Mesh& mesh = plan.mesh;
  Serving serving;
  for (const std::int64_t bytes : bytes_per_rank(plan))
    serving.ranks.push_back({mesh.coordinate(std::ssize(serving.ranks), "pp"), static_cast<double>(bytes)});

  // One sequence for each rank along ep, which cuts the batch.
  TraceOptions options{.capacity = seq};
  for (const ModelInput& input : model.inputs)
    options.inputs.push_back({input.name, input.shape_for(mesh.size("ep"), seq), input.dtype});
  const Program program = trace(registry, model, plan, options);
  const auto add = [&](const ValueType& type, double ServingRank::*bytes, double bytes_each) {
    for (std::int64_t rank = 0; rank < mesh.ranks(); ++rank) {
      if (serving.ranks[rank].stage == type.stage)
        serving.ranks[rank].*bytes +=
            bytes_each * static_cast<double>(count(region_of(type.spec, type.shape, mesh, rank)));
    }
  };
  for (std::size_t i = 0; i < program.instructions.size(); ++i) {
    if (program.instructions[i].kind != Instruction::Kind::remember) continue;
    // Pooled rows are there to reach past the window.
    double share = share_filled(registry, program, i);
    if (share == 1) share = static_cast<double>(tokens_kept(registry, program, i, seq)) / static_cast<double>(seq);
    add(program.values[program.instructions[i].outputs[0]], &ServingRank::cache_bytes, share * element_bytes);
  }
  for (const auto& [path, state] : program.states) {
    if (!state.is_cache) add(state.type, &ServingRank::state_bytes, state_element_bytes);
  }

  const auto room = [&](const ServingRank& rank) {
    const double free = (1 - serving_reserve) * gpu.memory_bytes - rank.weight_bytes;
    return std::pair(free < 0 ? free : rank.sequence_bytes() > 0 ? free / rank.sequence_bytes() : INFINITY, free);
  };
  serving.fullest = std::ranges::min_element(serving.ranks, {}, room) - serving.ranks.begin();
  serving.sequences = room(serving.ranks[serving.fullest]).first;
  return serving;
}

}  // namespace shardwright::cost
