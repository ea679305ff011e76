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
  if (!keeps_weights_) sweeps_ = sweeps_in(registry_, program);
  is_swept_.assign(program.instructions.size(), false);
  for (const auto& entry : sweeps_) {
    for (const Sweep::Step& step : entry.second.steps) is_swept_[step.instruction] = true;
  }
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
    if (const auto sweep = sweeps_.find(i); sweep != sweeps_.end()) {
      run_sweep(sweep->second, rank);
      i = sweep->second.end() - 1;
      continue;
    }
    if (is_swept_[i]) continue;
    execute(instruction, rank);
    for (const std::size_t value : expiring_[i]) block(value, rank).reset();
  }
}

void Executor::run_sweep(const Sweep& sweep, std::int64_t rank) {
  std::vector<std::size_t> expiring;
  for (std::size_t i = sweep.begin; i < sweep.end(); ++i) {
    if (!is_swept_[i]) execute(program_->instructions[i], rank);
    expiring.insert(expiring.end(), expiring_[i].begin(), expiring_[i].end());
  }
  // Only the results that are needed afterwards get room for all the members.
  for (const Sweep::Step& step : sweep.steps) {
    for (const std::size_t value : program_->instructions[step.instruction].outputs) {
      if (!contains(expiring, value)) std::ranges::fill(array(value, rank).bytes(), std::byte{0});
    }
  }
  for (const std::int64_t member : outline(sweep.stack, rank).indices(0)) run_member(sweep, rank, member);
  for (const std::size_t value : expiring) block(value, rank).reset();
}

void Executor::run_member(const Sweep& sweep, std::int64_t rank, std::int64_t member) {
  const auto room_for = [&](std::size_t value, std::optional<std::size_t> along, Block& room) {
    Array part = outline(value, rank);
    if (along) part.region[*along] = {{member, member + 1}};
    part.shape = shape_of(part.region);
    if (!room) room = cluster_.memory().take(bytes_of(part.dtype, count(part.shape)));
    part.data = room.get();
    return part;
  };
  std::map<std::size_t, Block> made;
  for (const Sweep::Step& step : sweep.steps) {
    const Instruction& instruction = program_->instructions[step.instruction];
    std::vector<Block> copies(instruction.inputs.size());
    std::vector<Array> inputs;
    for (std::size_t i = 0; i < instruction.inputs.size(); ++i) {
      const std::size_t value = instruction.inputs[i];
      const bool is_copied = step.inputs[i] && !made.contains(value);
      Block& room = is_copied ? copies[i] : made.contains(value) ? made[value] : block(value, rank);
      const Array& part = inputs.emplace_back(room_for(value, step.inputs[i], room));
      if (!is_copied) continue;
      const Array all = array(value, rank);
      copy_region(part.region, part.dtype, all.region, all.bytes(), part.region, part.bytes());
    }
    std::vector<Array> outputs;
    for (std::size_t i = 0; i < instruction.outputs.size(); ++i)
      outputs.push_back(room_for(instruction.outputs[i], step.outputs[i], made[instruction.outputs[i]]));
    if (instruction.kind == Kind::load) {
      read_weight(instruction.name, rank, outputs[0]);
    } else {
      run_kernel(instruction, rank, std::move(inputs), outputs);
    }
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (!block(instruction.outputs[i], rank)) continue;
      const Array& part = outputs[i];
      const Array all = array(instruction.outputs[i], rank);
      if (step.outputs[i]) {
        copy_region(part.region, part.dtype, part.region, part.bytes(), all.region, all.bytes());
      } else {
        std::ranges::transform(all.floats(), part.floats(), all.floats().begin(), std::plus{});
      }
    }
    for (const std::size_t value : expiring_[step.instruction]) made.erase(value);
  }
}

Array Executor::outline(std::size_t value, std::int64_t rank) const {
  const ValueType& type = program_->values[value];
  Array made{type.shape, region_of(type.spec, type.shape, program_->mesh, rank), {}, type.dtype};
  made.shape = shape_of(made.region);
  return made;
}

Array Executor::array(std::size_t value, std::int64_t rank) {
  Array made = outline(value, rank);
  if (!block(value, rank)) block(value, rank) = cluster_.memory().take(bytes_of(made.dtype, count(made.shape)));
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
  read_weight(instruction.name, rank, part);
}

void Executor::read_weight(const std::string& name, std::int64_t rank, const Array& part) {
  const Program::Weight& weight = program_->weights.at(name);
  // Without the dims of size 1 that follow the first.
  Region region(part.region.end() - std::ssize(weight.shape), part.region.end());
  if (!region.empty()) region.front() = part.region.front();
  if (weight.members.empty()) return read_(parameter(name, weight.shape), rank, region, part.bytes());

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
  const auto arrays = [&](const std::vector<std::size_t>& values) {
    std::vector<Array> all;
    all.reserve(values.size());
    for (const std::size_t value : values) all.push_back(array(value, rank));
    return all;
  };
  run_kernel(instruction, rank, arrays(instruction.inputs), arrays(instruction.outputs));
}

void Executor::run_kernel(const Instruction& instruction, std::int64_t rank, std::vector<Array> inputs,
                          std::vector<Array> outputs) {
  const auto& op = registry_.get<Op>(instruction.name);
  ThreadPool& pool = cluster_.pool();
  Kernel kernel{std::move(inputs), std::move(outputs), instruction.attributes, position_};
  kernel.threads = std::max<std::int64_t>(
      1, pool.threads() / cluster_.local_on(program_->values[instruction.outputs[0]].stage).size());
  kernel.parallel = [&](std::int64_t items, const std::function<void(Range)>& work) {
    const std::int64_t shares = std::min(items, kernel.threads);
    pool.run(shares, [&](std::int64_t share) { work(deal({0, items}, shares, share)); });
  };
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
