#include "cost/workload.hpp"

#include <map>
#include <set>
#include <shardwright/text.hpp>

namespace shardwright::cost {
namespace {

using Kind = Instruction::Kind;

/// What is known of one value of the program.
struct Facts {
  /// On the first rank, without the empty rows.
  double elements = 0;
  double fill = 1;
  /// How many of its rows stem from one token.
  double copies = 1;
  /// It is made of weights and constants alone.
  bool is_weight = false;
  /// The value that a trainer keeps in its place: the one that it is a view of, or the shard that it was gathered
  /// from, which is gathered again for the backward pass.
  std::size_t storage = 0;
  std::size_t segment = 0;
  /// Which of the segment's exchanges gathered it, until an op keeps it.
  std::optional<std::size_t> gathered_by{};
  bool is_from_pointwise = false;
  int pointwise_readers = 0;
  int other_readers = 0;

  bool is_chained() const { return is_from_pointwise && pointwise_readers == 1 && other_readers == 0; }
};

/// What holds for all the ops that keep a value.
struct Keepers {
  bool are_matmuls = true;
  bool are_combining = true;
};

double real(std::int64_t count) { return static_cast<double>(count); }

/// In floating point, since a whole batch of scores or logits may not fit 64 bits.
double local_elements(const Spec& spec, const Shape& shape, const Mesh& mesh) {
  double elements = 1;
  for (const Ranges& ranges : region_of(spec, shape, mesh, 0)) elements *= real(count(ranges));
  return elements;
}

double local_elements(const ValueType& type, const Mesh& mesh) { return local_elements(type.spec, type.shape, mesh); }

void count_in(Traffic& traffic, Collective collective, double elements) {
  const double rounds = collective == Collective::all_reduce ? 2 : 1;
  traffic.calls += rounds;
  traffic.elements += rounds * elements;
}

class Tally {
 public:
  Tally(const Registry& registry, const Program& program, const std::vector<std::string>& blocks)
      : registry_(registry),
        program_(program),
        blocks_(blocks),
        facts_(program.values.size()),
        kept_(blocks.size() + 2) {
    workload_.segments.resize(blocks.size() + 2);
  }

  Workload sum(const Gradients& gradients) && {
    for (const Instruction& instruction : program_.instructions) {
      enter(instruction.path);
      segment_of_.push_back(at_);
      follow(instruction);
      if (instruction.kind == Kind::load) add_weight(instruction);
      if (instruction.kind == Kind::collective) add_collective(instruction);
      if (instruction.kind == Kind::op) add_op(instruction);
    }
    for (const Gradients::Step& step : gradients.collectives) add_backward(step);
    for (const Gradients::Sum& sum : gradients.sums) add_sum(sum);
    for (const auto& [name, value] : program_.outputs) workload_.segments.back().logits += facts_[value].elements;
    for (const Facts& value : facts_) {
      Segment& segment = workload_.segments[value.segment];
      if (value.is_chained()) segment.chained_elements += value.elements;
      if (!value.is_weight) segment.largest_value = std::max(segment.largest_value, value.elements);
    }
    for (std::size_t s = 0; s < kept_.size(); ++s) add_kept(workload_.segments[s], kept_[s]);
    return std::move(workload_);
  }

 private:
  Segment& segment() { return workload_.segments[at_]; }

  /// What runs between two lists of blocks goes with the last segment.
  void enter(const std::string& path) {
    const auto block = std::ranges::find_if(
        blocks_, [&](const std::string& own) { return path == own || path.starts_with(own + "."); });
    if (block != blocks_.end() || at_ > 0) at_ = 1 + (block - blocks_.begin());
  }

  /// Gives the results what they inherit from the operands.
  void follow(const Instruction& instruction) {
    double fill = 1;
    double copies = 1;
    bool is_weight = instruction.kind != Kind::input;
    for (const std::size_t id : instruction.inputs) {
      const Facts& operand = facts_[id];
      fill = std::min(fill, operand.fill);
      copies = std::max(copies, operand.copies);
      is_weight = is_weight && operand.is_weight;
      if (operand.segment != at_ && !operand.is_weight) segment().input = std::max(segment().input, operand.elements);
    }
    for (const std::size_t id : instruction.outputs) {
      facts_[id] = {.elements = fill * local_elements(program_.values[id], program_.mesh),
                    .fill = fill,
                    .copies = copies,
                    .is_weight = is_weight,
                    .storage = id,
                    .segment = at_};
    }
  }

  void add_weight(const Instruction& load) {
    const Program::Weight& parameter = program_.weights.at(load.name);
    if (!loaded_.emplace(at_, &parameter).second) return;
    const double elements = facts_[load.outputs[0]].elements;
    (contains(cut_axes(parameter.spec), "ep") ? segment().expert_parameters : segment().parameters) += elements;
    if (at_ == blocks_.size() + 1 && loaded_.contains({0, &parameter})) workload_.tied_parameters += elements;
    for (const std::vector<Cut>& cuts : parameter.spec.dims) {
      for (const Cut& cut : cuts) {
        const std::int64_t ways = program_.mesh.size(cut.axes);
        for (const Part& part : cut.grain.parts) {
          const bool repeats = part.leaders > 0 && part.units % ways != 0;
          workload_.repeats_units |= repeats;
          workload_.is_even &= repeats ? part.leaders % ways == 0 && ways % part.units == 0 : part.units % ways == 0;
        }
      }
    }
  }

  void add_collective(const Instruction& one) {
    Facts& from = facts_[one.inputs[0]];
    Facts& to = facts_[one.outputs[0]];
    ++from.other_readers;
    // The pipeline's simulator prices the hand-overs between stages.
    if (one.collective == Collective::slice || one.collective == Collective::send) return;
    Exchange& exchange = exchange_for(segment(), one.collective, one.axes);
    exchange.copies = from.copies;
    count_in(exchange.forward, one.collective, std::max(from.elements, to.elements));
    ++segment().launches;
    if (one.collective != Collective::all_gather || to.elements <= from.elements) return;
    to.gathered_by = &exchange - segment().exchanges.data();
    to.storage = from.storage;
  }

  void add_backward(const Gradients::Step& step) {
    if (step.collective == Collective::send) return;
    const Shape& shape = program_.values[step.value].shape;
    const double elements =
        std::max(local_elements(step.from, shape, program_.mesh), local_elements(step.to, shape, program_.mesh));
    Exchange& exchange = exchange_for(workload_.segments[segment_of_[step.instruction]], step.collective, step.axes);
    count_in(exchange.backward, step.collective, facts_[step.value].fill * elements);
  }

  /// Data parallelism and the pipeline are not traced. Their sums are priced with the weights' state.
  void add_sum(const Gradients::Sum& sum) {
    if (sum.kind != Gradients::Sum::Kind::replicated && sum.kind != Gradients::Sum::Kind::repeated) return;
    Summed wanted{sum.holders.empty() ? program_.mesh.size(sum.axes) : 1, stride_of(sum.axes)};
    for (const std::vector<std::int64_t>& group : sum.holders) wanted.ranks = std::max(wanted.ranks, std::ssize(group));
    const auto key = [](const Summed& one) { return std::pair(one.ranks, one.stride); };
    std::vector<Summed>& all = workload_.segments[segment_of_[sum.load]].sums;
    const auto found = std::ranges::find(all, key(wanted), key);
    (found == all.end() ? all.emplace_back(wanted) : *found).elements += real(sum.elements);
  }

  std::int64_t stride_of(const std::vector<std::string>& axes) const {
    std::int64_t stride = program_.mesh.ranks();
    for (const std::string& axis : axes) stride = std::min(stride, program_.mesh.neighbour(0, axis, 1));
    return stride;
  }

  Exchange& exchange_for(Segment& sums, Collective collective, const std::vector<std::string>& axes) const {
    using enum Exchange::Over;
    const Exchange wanted{.over = contains(axes, "ep") ? ep : (contains(axes, "tp") ? tp : cp),
                          .is_all_to_all = collective == Collective::all_to_all,
                          .ranks = program_.mesh.size(axes),
                          .stride = stride_of(axes)};
    const auto key = [](const Exchange& one) { return std::tuple(one.over, one.is_all_to_all, one.ranks, one.stride); };
    std::vector<Exchange>& all = sums.exchanges;
    const auto found = std::ranges::find(all, key(wanted), key);
    return found == all.end() ? all.emplace_back(wanted) : *found;
  }

  void add_op(const Instruction& op) {
    Cost cost = cost_on(registry_, program_, op, 0);
    // Routing adds a dim. Empty rows along the sequence, as pooling leaves, spare the ops after it nothing.
    if (cost.fill.value_or(1) < 1 && !op.inputs.empty() &&
        program_.values[op.outputs[0]].shape.size() <= program_.values[op.inputs[0]].shape.size())
      cost.fill.reset();
    Facts& first = facts_[op.outputs[0]];
    if (first.is_weight) return;
    const double fill = std::min(first.fill, cost.fill.value_or(1));
    if (cost.fill) refill(op, *cost.fill);
    if (cost.flops == 0 && cost.elements == 0 && op.inputs.size() == 1 && op.outputs.size() == 1)
      first.storage = facts_[op.inputs[0]].storage;

    double weights = 0;
    const bool is_pointwise = cost.flops == 0 && cost.elements > 0 && !cost.fill;
    for (const std::size_t id : op.inputs) {
      Facts& operand = facts_[id];
      if (operand.is_weight) weights += operand.elements;
      ++(is_pointwise && operand.segment == at_ ? operand.pointwise_readers : operand.other_readers);
    }
    first.is_from_pointwise = is_pointwise;
    const bool is_matmul = cost.flops > 0 && weights > 0 && cost.scores == 0;
    Segment& sums = segment();
    if (is_matmul) {
      sums.matmul_flops += fill * cost.flops;
      sums.matmul_elements += fill * std::max(0.0, cost.elements - weights);
      if (fill < 1) sums.expert_flops += fill * cost.flops;
      sums.matmul_weights += weights;
    } else {
      sums.attention_flops += fill * cost.flops;
      sums.scores += fill * cost.scores;
      sums.pointwise_elements += fill * cost.elements;
    }
    if (cost.flops > 0 || cost.elements > 0) ++sums.launches;

    for (const std::size_t number : cost.kept) {
      // A backward pass may save by-products that the forward pass here does not list.
      if (number >= op.inputs.size() + op.outputs.size()) continue;
      Facts& value = facts_[number < op.inputs.size() ? op.inputs[number] : op.outputs[number - op.inputs.size()]];
      if (value.is_weight) continue;
      Keepers& keepers = kept_[at_][value.storage];
      keepers.are_matmuls &= is_matmul;
      keepers.are_combining &= value.fill < first.fill;
      if (const auto exchange = std::exchange(value.gathered_by, std::nullopt))
        workload_.segments[value.segment].exchanges[*exchange].regathered += value.elements;
    }
  }

  void refill(const Instruction& op, double fill) {
    if (fill < facts_[op.outputs[0]].fill) ++segment().routings;
    for (const std::size_t id : op.outputs) {
      facts_[id].elements = fill * local_elements(program_.values[id], program_.mesh);
      facts_[id].fill = fill;
      // Rows are routed along the first dim.
      facts_[id].copies = fill < 1 ? std::max(1.0, fill * real(program_.values[id].shape.at(0))) : 1;
    }
  }

  void add_kept(Segment& sums, const std::map<std::size_t, Keepers>& kept) const {
    for (const auto& [id, keepers] : kept) {
      const Facts& value = facts_[id];
      sums.kept += value.elements;
      if (value.is_chained()) sums.kept_chained += value.elements;
      if (keepers.are_matmuls) sums.kept_for_matmuls += value.elements;
      if (keepers.are_combining) sums.kept_for_combining += value.elements;
    }
  }

  const Registry& registry_;
  const Program& program_;
  const std::vector<std::string>& blocks_;
  std::vector<Facts> facts_;
  /// For each segment the values that it keeps.
  std::vector<std::map<std::size_t, Keepers>> kept_;
  std::set<std::pair<std::size_t, const Program::Weight*>> loaded_;
  /// For each instruction.
  std::vector<std::size_t> segment_of_;
  std::size_t at_ = 0;
  Workload workload_;
};

}  // namespace

Workload workload_of(const Registry& registry, const Program& program, const Gradients& gradients,
                     const std::vector<std::string>& blocks) {
  return Tally(registry, program, blocks).sum(gradients);
}

}  // namespace shardwright::cost
