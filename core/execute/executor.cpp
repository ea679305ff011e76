#include "execute/executor.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "base/buffer.hpp"
#include "model/tree.hpp"
#include "registry/blame.hpp"
#include "transfer/runs.hpp"

namespace shardwright {
namespace {

using Kind = Instruction::Kind;

bool is_solitary(const Instruction& instruction) {
  return instruction.kind != Kind::collective && instruction.kind != Kind::probe;
}

}  // namespace

std::int64_t loaded_bytes(const Program& program, Range ranks) {
  std::int64_t bytes = 0;
  for (const Instruction& instruction : program.instructions) {
    if (instruction.kind != Instruction::Kind::load) continue;
    const ValueType& type = program.values[instruction.outputs[0]];
    for (std::int64_t rank = ranks.begin; rank < ranks.end; ++rank) {
      if (program.mesh.coordinate(rank, "pp") == type.stage)
        bytes += bytes_of(DType::f32, count(region_of(type.spec, type.shape, program.mesh, rank)));
    }
  }
  return bytes;
}

bool weights_fit_in_memory(const Program& program) {
  return loaded_bytes(program, {0, program.mesh.ranks()}) < available_memory_bytes() / 4 * 3;
}

Executor::Executor(Cluster& cluster, const Registry& registry, const Module& root, WeightReader read,
                   bool keeps_weights)
    : cluster_(cluster),
      registry_(registry),
      read_(std::move(read)),
      keeps_weights_(keeps_weights),
      kept_(static_cast<std::size_t>(cluster.local().size())) {
  walk("", root, [&](const std::string& path, const NodePtr& node) {
    if (const auto* one = node_as<Parameter>(*node)) parameters_.emplace(one->name.empty() ? path : one->name, one);
    return true;
  });
}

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
    if (instruction.kind == Kind::collective) {
      const std::size_t from = instruction.inputs[0];
      const std::size_t to = instruction.outputs[0];
      parts_[to] = cluster_.communicate(parts_[from], program_->values[from], program_->values[to], instruction.axes);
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
    const std::size_t own = (instruction.kind == Kind::write_state ? instruction.inputs : instruction.outputs)[0];
    if (program_->values[own].stage != stage) continue;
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
  if (tensor.shape != part.global_shape || tensor.dtype != part.dtype) {
    throw Error(fmt::format("the program takes {} {}, and is given {} {}", name_of(part.dtype),
                            bracketed(part.global_shape), name_of(tensor.dtype), bracketed(tensor.shape)));
  }
  copy_region(part.region, part.dtype, whole(tensor.shape), tensor.bytes, part.region, part.bytes());
}

void Executor::overwrite(std::size_t value, const HostTensor& whole) {
  const ValueType& type = program_->values[value];
  const Range ranks = cluster_.local_on(type.stage);
  for (std::int64_t rank = ranks.begin; rank < ranks.end; ++rank) {
    fill(value, rank, whole);
    // The first term of a sum is all of it.
    const auto is_later = [&](const std::string& axis) { return program_->mesh.coordinate(rank, axis) > 0; };
    if (type.spec.reduction == Reduction::sum && std::ranges::any_of(type.spec.partial, is_later))
      std::ranges::fill(array(value, rank).bytes(), std::byte{0});
  }
}

void Executor::execute(const Instruction& instruction, std::int64_t rank) {
  switch (instruction.kind) {
    case Kind::input:
      return fill(instruction.outputs[0], rank, inputs_->at(instruction.name));
    case Kind::constant:
      return constant(instruction, rank);
    case Kind::load:
      return load(instruction, rank);
    case Kind::op:
      return compute(instruction, rank);
    case Kind::read_state:
      return read_state(instruction, rank);
    case Kind::remember:
      return remember(instruction, rank);
    case Kind::write_state:
      kept_on(rank).states[instruction.name] = block(instruction.inputs[0], rank);
      return;
    case Kind::collective:
    case Kind::probe:
      return;
  }
}

void Executor::constant(const Instruction& instruction, std::int64_t rank) {
  const auto as_float = [](const Data& number) { return static_cast<float>(number.as_real()); };
  const std::size_t result = instruction.outputs[0];
  if (!instruction.attributes.is_list()) {
    std::ranges::fill(array(result, rank).floats(), as_float(instruction.attributes));
    return;
  }
  HostTensor table{program_->values[result].shape};
  std::ranges::transform(instruction.attributes.as_list(), table.as<float>().begin(), as_float);
  fill(result, rank, table);
}

const Parameter& Executor::parameter(const std::string& name, std::span<const std::int64_t> shape) const {
  const auto found = parameters_.find(name);
  if (found != parameters_.end() && std::ranges::equal(found->second->shape(), shape)) return *found->second;
  throw Error(fmt::format("the program reads {} of shape {}, which the model does not have", name,
                          bracketed({shape.begin(), shape.end()})));
}

void Executor::load(const Instruction& instruction, std::int64_t rank) {
  const std::size_t result = instruction.outputs[0];
  Block& kept = kept_on(rank).weights[instruction.name];
  block(result, rank) = kept;
  if (kept) return;
  const Array part = array(result, rank);
  if (keeps_weights_) kept = block(result, rank);
  const Program::Weight& weight = program_->weights.at(instruction.name);
  // Without the dims of size 1 that follow the first.
  Region region(part.region.end() - std::ssize(weight.shape), part.region.end());
  if (!region.empty()) region.front() = part.region.front();
  if (weight.members.empty()) return read_(parameter(instruction.name, weight.shape), rank, region, part.bytes());

  region.erase(region.begin());
  const std::int64_t size = bytes_of(DType::f32, count(region));
  std::int64_t offset = 0;
  for (const std::int64_t member : part.indices(0)) {
    read_(parameter(weight.members[member], std::span(weight.shape).subspan(1)), rank, region,
          slice(part.bytes(), offset, size));
    offset += size;
  }
}

void Executor::compute(const Instruction& instruction, std::int64_t rank) {
  const auto& op = registry_.get<Op>(instruction.name);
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
    op.compute(kernel);
  } catch (...) {
    throw Error(fmt::format("rank {} failed in {} ({}): {}", rank,
                            instruction.path.empty() ? "the model" : instruction.path,
                            credit<Op>(registry_, instruction.name), current_failure()));
  }
}

void Executor::read_state(const Instruction& instruction, std::int64_t rank) {
  Block& kept = kept_on(rank).states[instruction.name];
  Block& result = block(instruction.outputs[0], rank);
  result = position_ == 0 ? nullptr : kept;
  if (!result) std::ranges::fill(array(instruction.outputs[0], rank).bytes(), std::byte{0});
  kept = result;
}

void Executor::remember(const Instruction& instruction, std::int64_t rank) {
  read_state(instruction, rank);
  const Array all = array(instruction.outputs[0], rank);
  Array rows = array(instruction.inputs[0], rank);
  rows.region[1] = {{position_, position_ + rows.shape[1]}};
  if (rows.region[1].front().end > all.shape[1]) throw Error(fmt::format("{} is full", instruction.name));
  copy_region(rows.region, rows.dtype, rows.region, rows.bytes(), all.region, all.bytes());
}

}  // namespace shardwright
