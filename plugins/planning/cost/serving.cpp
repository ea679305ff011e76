#include "cost/serving.hpp"

#include <algorithm>
#include <cmath>

#include "cost/workload.hpp"
#include "plan/load.hpp"
#include "program/trace.hpp"

namespace shardwright::cost {
namespace {

/// How many tokens back the remembered value is read, by the first op that scores it or anything made from it.
std::int64_t tokens_kept(const Program& program, std::size_t remember, std::int64_t seq) {
  std::vector<bool> is_derived(program.values.size());
  is_derived[program.instructions[remember].outputs[0]] = true;
  for (std::size_t i = remember + 1; i < program.instructions.size(); ++i) {
    const Instruction& reader = program.instructions[i];
    if (std::ranges::none_of(reader.inputs, [&](std::size_t id) { return is_derived[id]; })) continue;
    for (const std::size_t id : reader.outputs) is_derived[id] = true;
    if (reader.kind != Instruction::Kind::op) continue;
    const Cost cost = cost_on(0, program, reader);
    if (cost.window > 0 || cost.scores > 0) return cost.window > 0 ? std::min(cost.window, seq) : seq;
  }
  return seq;
}

}  // namespace

Serving estimate_serving(const PlannedModel& model, const Registry& registry, const Gpu& gpu, std::int64_t seq,
                         double element_bytes) {
  const Mesh& mesh = model.plan.mesh;
  Serving serving;
  for (const std::int64_t bytes : bytes_per_rank(model.plan, model.alike))
    serving.ranks.push_back({mesh.coordinate(std::ssize(serving.ranks), "pp"), static_cast<double>(bytes)});

  // One sequence for each rank along ep, which cuts the batch.
  TraceOptions options{.capacity = seq};
  for (const std::string& name : input_names(model)) options.inputs.push_back({name, {mesh.size("ep"), seq}});
  const Program program = trace(model, registry, options);
  for (std::size_t i = 0; i < program.instructions.size(); ++i) {
    if (program.instructions[i].kind != Instruction::Kind::remember) continue;
    const ValueType& cache = program.values[program.instructions[i].outputs[0]];
    const double share = static_cast<double>(tokens_kept(program, i, seq)) / static_cast<double>(seq);
    for (std::int64_t rank = 0; rank < mesh.ranks(); ++rank) {
      if (serving.ranks[rank].stage != cache.stage) continue;
      serving.ranks[rank].cache_bytes +=
          share * element_bytes * static_cast<double>(count(region_of(cache.spec, cache.shape, mesh, rank)));
    }
  }

  const auto room = [&](const ServingRank& rank) {
    const double free = (1 - serving_reserve) * gpu.memory_bytes - rank.weight_bytes;
    return std::pair(free < 0 ? free : rank.cache_bytes > 0 ? free / rank.cache_bytes : INFINITY, free);
  };
  serving.fullest = std::ranges::min_element(serving.ranks, {}, room) - serving.ranks.begin();
  serving.sequences = room(serving.ranks[serving.fullest]).first;
  return serving;
}

}  // namespace shardwright::cost
