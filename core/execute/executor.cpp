#include "execute/executor.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <shardwright/error.hpp>

#include "base/buffer.hpp"
#include "registry/blame.hpp"
#include "sharding/deal.hpp"
#include "transfer/runs.hpp"

namespace shardwright {
namespace {

using Kind = Instruction::Kind;

bool is_solitary(const Instruction& instruction) {
  return instruction.kind != Kind::move && instruction.kind != Kind::probe;
}

}  // namespace

Executor::Executor(Cluster& cluster, WeightReader read, bool keeps_weights)
    : cluster_(cluster),
      read_(std::move(read)),
      keeps_weights_(keeps_weights),
      kept_(static_cast<std::size_t>(cluster.local().size())) {}

void Executor::start(const Program& program, const Inputs& inputs, std::int64_t position) {
  program_ = &program;
  inputs_ = &inputs;
  position_ = position;
  next_ = 0;
  parts_.assign(program.values.size(), Parts(kept_.size()));
  expiring_.assign(program.instructions.size(), {});
  std::vector<bool> needed(program.values.size());
  for (const auto& output : program.outputs) needed[output.second] = true;
  for (std::size_t i = program.instructions.size(); i-- > 0;) {
    for (const auto* values : {&program.instructions[i].outputs, &program.instructions[i].inputs}) {
      for (const std::size_t value : *values) {
        if (!needed[value]) expiring_[i].push_back(value);
        needed[value] = true;
      }
    }
  }
}

const Instruction* Executor::advance() {
  const std::vector<Instruction>& all = program_->instructions;
  const auto expire = [&](std::size_t i) {
    for (const std::size_t value : expiring_[i]) std::ranges::fill(parts_[value], nullptr);
  };
  if (next_ > 0) expire(next_ - 1);
  while (next_ < all.size()) {
    const Instruction& instruction = all[next_];
    if (instruction.kind == Kind::probe) return &all[next_++];
    if (instruction.kind == Kind::move) {
      const std::size_t from = instruction.inputs[0];
      const std::size_t to = instruction.outputs[0];
      parts_[to] = cluster_.move(parts_[from], program_->values[from], program_->values[to]);
      expire(next_++);
      continue;
    }
    std::size_t end = next_;
    while (end < all.size() && is_solitary(all[end])) ++end;
    cluster_.pool().run(cluster_.local().size(), [&](std::int64_t r) { run_alone(cluster_.local().begin + r, end); });
    next_ = end;
  }
  return nullptr;
}

Inputs Executor::run(const Program& program, const Inputs& inputs, std::int64_t position) {
  start(program, inputs, position);
  while (advance() != nullptr) {
  }
  Inputs outputs;
  for (const auto& [name, value] : program.outputs) {
    std::vector<Held> parts = collect(value);
    if (!parts.empty())
      outputs.emplace(name, assemble(std::move(parts), program.values[value].shape, program.values[value].dtype));
  }
  return outputs;
}

void Executor::run_alone(std::int64_t rank, std::size_t end) {
  const std::int64_t stage = program_->mesh.coordinate(rank, "pp");
  for (std::size_t i = next_; i < end; ++i) {
    const Instruction& instruction = program_->instructions[i];
    if (program_->values[instruction.outputs[0]].stage != stage) continue;
    execute(instruction, rank);
    for (const std::size_t value : expiring_[i]) block(value, rank).reset();
  }
}

Array Executor::array(std::size_t value, std::int64_t rank) {
  const ValueType& type = program_->values[value];
  Array made{type.shape, region_of(type.spec, type.shape, program_->mesh, rank), {}, type.dtype};
  made.shape = shape_of(made.region);
  if (!block(value, rank)) block(value, rank) = cluster_.memory().take(bytes_of(type.dtype, count(made.shape)));
  made.data = block(value, rank).get();
  return made;
}

void Executor::fill(std::size_t value, std::int64_t rank, const HostTensor& tensor) {
  const Array part = array(value, rank);
  copy_region(part.region, part.dtype, whole(tensor.shape), tensor.bytes, part.region, part.bytes());
}

void Executor::overwrite(std::size_t value, const HostTensor& whole) {
  const Range ranks = cluster_.local_on(program_->values[value].stage);
  for (std::int64_t rank = ranks.begin; rank < ranks.end; ++rank) fill(value, rank, whole);
}

void Executor::execute(const Instruction& instruction, std::int64_t rank) {
  const std::size_t result = instruction.outputs[0];
  if (instruction.kind == Kind::input) fill(result, rank, inputs_->at(instruction.name));
  if (instruction.kind == Kind::constant)
    array(result, rank).floats()[0] = static_cast<float>(instruction.attributes.as_real());
  if (instruction.kind == Kind::op) compute(instruction, rank);
  if (instruction.kind == Kind::remember) remember(instruction, rank);
  if (instruction.kind == Kind::load) load(instruction, rank);
}

void Executor::load(const Instruction& instruction, std::int64_t rank) {
  const std::size_t result = instruction.outputs[0];
  const Parameter& first = instruction.members.empty() ? *instruction.parameter : *instruction.members.front();
  Block& kept = kept_[rank - cluster_.local().begin].weights[&first];
  block(result, rank) = kept;
  if (kept) return;
  const Array weight = array(result, rank);
  if (keeps_weights_) kept = block(result, rank);
  // Without the dims of size 1 that follow a stack's first.
  Region region(weight.region.end() - std::ssize(first.dims), weight.region.end());
  if (instruction.members.empty()) {
    if (!region.empty()) region.front() = weight.region.front();
    return read_(first, rank, region, weight.bytes());
  }
  const std::int64_t size = bytes_of(DType::f32, count(region));
  std::int64_t offset = 0;
  for (const std::int64_t member : weight.indices(0)) {
    read_(*instruction.members[member], rank, region, slice(weight.bytes(), offset, size));
    offset += size;
  }
}

void Executor::compute(const Instruction& instruction, std::int64_t rank) {
  ThreadPool& pool = cluster_.pool();
  Kernel kernel{.inputs = {}, .outputs = {}, .attributes = instruction.attributes, .position = position_};
  kernel.threads = std::max<std::int64_t>(
      1, pool.threads() / cluster_.local_on(program_->values[instruction.outputs[0]].stage).size());
  kernel.parallel = [&](std::int64_t items, const std::function<void(Range)>& work) {
    const std::int64_t shares = std::min(items, kernel.threads);
    pool.run(shares, [&](std::int64_t share) { work(deal({0, items}, shares, share)); });
  };
  for (const std::size_t value : instruction.inputs) kernel.inputs.push_back(array(value, rank));
  for (const std::size_t value : instruction.outputs) kernel.outputs.push_back(array(value, rank));
  try {
    instruction.op->compute(kernel);
  } catch (...) {
    throw Error(fmt::format("rank {} failed in {} ({}): {}", rank,
                            instruction.path.empty() ? "the model" : instruction.path, instruction.credit,
                            current_failure()));
  }
}

void Executor::remember(const Instruction& instruction, std::int64_t rank) {
  Block& kept = kept_[rank - cluster_.local().begin].effects[instruction.name];
  block(instruction.outputs[0], rank) = position_ == 0 ? nullptr : kept;
  const Array all = array(instruction.outputs[0], rank);
  kept = block(instruction.outputs[0], rank);
  if (position_ == 0) std::ranges::fill(all.bytes(), std::byte{0});
  Array rows = array(instruction.inputs[0], rank);
  rows.region[1] = {{position_, position_ + rows.shape[1]}};
  if (rows.region[1].front().end > all.shape[1]) throw Error(fmt::format("{} is full", instruction.name));
  copy_region(rows.region, rows.dtype, rows.region, rows.bytes(), all.region, all.bytes());
}

}  // namespace shardwright
