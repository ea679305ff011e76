#include "execute/op_trial.hpp"

#include <fmt/format.h>

#include <cmath>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "execute/cluster.hpp"
#include "program/engine.hpp"
#include "registry/blame.hpp"
#include "transfer/runs.hpp"

namespace shardwright {
namespace {

using Tensors = std::vector<HostTensor>;

/// Inputs are near 1 in size, so this is far above rounding and far below any real fault.
constexpr float op_tolerance = 1e-3F;

class OpTrial {
 public:
  OpTrial(const Op& op, Direction direction, std::uint32_t seed)
      : op_(op), direction_(direction), pick_(seeded_pick(seed)) {}

  Trial run() {
    try {
      example_ = op_.example(pick_);
      signature_ = op_.signature(example_.inputs, example_.attributes);
      mesh_ = Mesh({{"a", pick_(2, 3)}, {"b", pick_(1, 4)}, {"c", pick_(1, 2)}});
      for (const Shape& shape : example_.inputs) {
        trial_.size += count(shape) * mesh_.ranks();
        inputs_.push_back(
            random_tensor(shape, example_.ids.contains(inputs_.size()) ? example_.ids.at(inputs_.size()) : 0));
      }
      for (const std::size_t i : example_.positive) {
        for (float& value : inputs_.at(i).as<float>()) value = std::fabs(value);
      }
      direction_ == Direction::gradient ? try_gradient() : try_forward();
    } catch (...) {
      trial_.failure = current_failure();
    }
    if (!trial_.failure.empty())
      trial_.failure +=
          fmt::format("\n  on {}, with the attributes {}{}", to_string(mesh_), example_.attributes.json(), layouts_);
    return trial_;
  }

 private:
  /// Floats keep away from 0, where functions have kinks and poles.
  HostTensor random_tensor(const Shape& shape, std::int64_t id_limit = 0) {
    HostTensor tensor{shape, id_limit > 0 ? DType::i64 : DType::f32};
    if (id_limit > 0) {
      for (std::int64_t& id : tensor.as<std::int64_t>()) id = pick_(0, id_limit - 1);
    } else {
      for (float& value : tensor.as<float>())
        value = static_cast<float>(pick_(500, 1500) * (2 * pick_(0, 1) - 1)) / 1000;
    }
    return tensor;
  }

  Grain random_grain(std::int64_t size) {
    std::int64_t units = pick_(1, size);
    while (size % units != 0) ++units;
    const std::array<Grain, 6> grains{{{},
                                       {},
                                       {},
                                       {{{1, units}}},
                                       {{{1, units, units * pick_(2, 3)}}},
                                       {std::vector<Part>(static_cast<std::size_t>(pick_(2, 3)))}}};
    return grains.at(static_cast<std::size_t>(pick_(0, grains.size() - 1)));
  }

  Operand random_operand(const Shape& shape, bool may_be_partial) {
    Operand operand{shape, Spec::replicated(shape.size()), pick_(0, 3) == 0};
    for (const Axis& axis : mesh_.axes()) {
      const auto d = static_cast<std::size_t>(pick_(0, std::ssize(shape) + 1));
      if (d > shape.size() && may_be_partial) operand.spec.partial.push_back(axis.name);
      if (d >= shape.size() || shape[d] == 0) continue;
      std::vector<Cut>& cuts = operand.spec.dims[d];
      if (cuts.empty() || pick_(0, 1) == 0) cuts.push_back({{}, cuts.empty() ? random_grain(shape[d]) : Grain{}});
      cuts.back().axes.push_back(axis.name);
    }
    return operand;
  }

  /// A rank's part. Of a partial value, its share of the sum: uneven, so that a function that is not linear shows.
  HostTensor part_of(const HostTensor& tensor, const Spec& spec, const Region& region, const Mesh& mesh,
                     std::int64_t rank) const {
    HostTensor part{shape_of(region), tensor.dtype};
    copy_region(region, tensor.dtype, whole(tensor.shape), tensor.bytes, region, part.bytes);
    for (const std::string& axis : spec.partial) {
      const auto others = static_cast<float>(mesh.size(axis) - 1);
      for (float& value : part.as<float>()) value = mesh.coordinate(rank, axis) == 0 ? value - others : 1;
    }
    return part;
  }

  /// Runs the kernel on every rank. Returns each output's parts, or nothing if there is no such kernel.
  std::vector<std::vector<Held>> run_ranks(const Tensors& operands, const Inference& inference, const Mesh& mesh,
                                           bool backward) {
    ProcessGroup processes;
    ThreadPool pool(1);
    Memory memory;
    std::vector<Parts> results(inference.outputs.size());
    const auto dtype_of = [&](std::size_t i) { return backward ? DType::f32 : signature_.outputs.at(i).dtype; };
    for (std::int64_t rank = 0; rank < mesh.ranks(); ++rank) {
      Kernel kernel{.inputs = {}, .outputs = {}, .attributes = example_.attributes};
      kernel.parallel = [](std::int64_t items, const std::function<void(Range)>& work) {
        for (const Range half : {Range{0, items / 2}, Range{items / 2, items}}) {
          if (half.size() > 0) work(half);
        }
      };
      Tensors parts(operands.size());
      for (std::size_t i = 0; i < operands.size(); ++i) {
        const Spec& spec = inference.inputs.at(i).spec;
        const Region region = region_of(spec, operands[i].shape, mesh, rank);
        parts[i] = part_of(operands[i], spec, region, mesh, rank);
        kernel.inputs.push_back({operands[i].shape, region, parts[i].shape, parts[i].dtype, parts[i].bytes.data()});
      }
      for (std::size_t i = 0; i < results.size(); ++i) {
        const Region region = region_of(inference.outputs[i].spec, inference.outputs[i].shape, mesh, rank);
        const std::int64_t size = bytes_of(dtype_of(i), count(region));
        std::byte* data = results[i].emplace_back(memory.take(size)).get();
        std::fill_n(data, size, std::byte{0xFF});  // NaN, to show what the kernel leaves unwritten.
        kernel.outputs.push_back({inference.outputs[i].shape, region, shape_of(region), dtype_of(i), data});
      }
      if (!backward) op_.compute(kernel);
      if (backward && !op_.gradient(kernel)) return {};
    }
    Cluster cluster(mesh, processes, pool, memory);
    std::vector<std::vector<Held>> held;
    for (std::size_t i = 0; i < results.size(); ++i)
      held.push_back(cluster.collect(results[i], {inference.outputs[i].shape, dtype_of(i), inference.outputs[i].spec}));
    return held;
  }

  Tensors run_whole(const Tensors& operands, const std::vector<Shape>& shapes, bool backward) {
    Inference uncut;
    for (const HostTensor& tensor : operands)
      uncut.inputs.push_back({tensor.shape, Spec::replicated(tensor.shape.size())});
    for (const Shape& shape : shapes) uncut.outputs.push_back({shape, Spec::replicated(shape.size())});
    Tensors results;
    for (auto& parts : run_ranks(operands, uncut, {}, backward)) results.push_back(std::move(parts.front().values));
    return results;
  }

  Tensors forward_whole(const Tensors& operands) {
    std::vector<Shape> shapes;
    for (const Signature::Tensor& output : signature_.outputs) shapes.push_back(output.shape);
    return run_whole(operands, shapes, false);
  }

  void hold_to(const Tensors& expected, const Tensors& operands, const Request& request) {
    const Inference inference = op_.infer(request);
    for (const auto* side : {&inference.inputs, &inference.outputs}) {
      for (const Operand& operand : *side) {
        layouts_ += fmt::format("\n  {} {} {}", side == &inference.inputs ? "input " : "output",
                                bracketed(operand.shape), to_string(operand.spec));
        require_sound(operand);
        trial_.was_cut = trial_.was_cut || !cut_axes(operand.spec).empty();
      }
    }
    const auto results = run_ranks(operands, inference, mesh_, direction_ == Direction::gradient);
    for (std::size_t i = 0; i < expected.size(); ++i) {
      for (const Held& got : results.at(i)) {
        const HostTensor right = part_of(expected[i], {}, got.region, mesh_, got.rank);
        const auto close = [](float a, float b) {
          return std::fabs(a - b) <= op_tolerance * std::max(1.0F, std::fabs(b));
        };
        if (right.dtype == DType::f32 ? std::ranges::equal(got.values.as<float>(), right.as<float>(), close)
                                      : got.values.bytes == right.bytes)
          continue;
        throw Error(fmt::format("output {} on rank {} is not that part of the whole result", i, got.rank));
      }
    }
  }

  void try_forward() {
    Request request{.direction = direction_, .mesh = mesh_, .attributes = example_.attributes, .inputs = {}};
    for (const HostTensor& input : inputs_)
      request.inputs.push_back(random_operand(input.shape, input.dtype == DType::f32));
    for (const Signature::Tensor& output : signature_.outputs) {
      if (direction_ == Direction::reverse) request.outputs.push_back(random_operand(output.shape, true));
    }
    hold_to(forward_whole(inputs_), inputs_, request);
  }

  void try_gradient() {
    const Backward backward = op_.backward(inputs_.size());
    const Tensors outputs = forward_whole(inputs_);
    Request request{.direction = direction_, .mesh = mesh_, .attributes = example_.attributes, .inputs = {}};
    Tensors operands;
    for (const std::size_t i : backward.saved) {
      operands.push_back(i < inputs_.size() ? inputs_[i] : outputs.at(i - inputs_.size()));
      request.inputs.push_back(random_operand(operands.back().shape, false));
    }
    operands.push_back(random_tensor(outputs.at(backward.incoming).shape));
    request.outputs = {random_operand(operands.back().shape, true)};
    std::vector<Shape> shapes;
    for (const std::size_t i : backward.produced) shapes.push_back(inputs_.at(i).shape);
    const Tensors gradients = run_whole(operands, shapes, true);
    if (gradients.empty()) return;
    for (std::size_t g = 0; g < gradients.size(); ++g)
      hold_to_slope(gradients[g], backward.produced[g], backward.incoming, operands.back());
    hold_to(gradients, operands, request);
  }

  void hold_to_slope(const HostTensor& gradient, std::size_t input, std::size_t output, const HostTensor& incoming) {
    constexpr float step = 0.01F;
    if (count(gradient.shape) == 0) return;
    const auto element = static_cast<std::size_t>(pick_(0, count(gradient.shape) - 1));
    double slope = 0;
    for (const float sign : {-1.0F, 1.0F}) {
      Tensors nudged = inputs_;
      nudged[input].as<float>()[element] += sign * step;
      const HostTensor result = forward_whole(nudged)[output];
      for (std::size_t i = 0; i < incoming.as<float>().size(); ++i)
        slope += double{sign} * result.as<float>()[i] * incoming.as<float>()[i] / (2 * step);
    }
    const float claimed = gradient.as<float>()[element];
    if (std::fabs(slope - claimed) <= 0.01 * std::max(1.0, std::fabs(slope))) return;
    throw Error(fmt::format("the gradient of input {} is {} where the forward kernel's slope is {:.6g}", input, claimed,
                            slope));
  }

  const Op& op_;
  Direction direction_;
  Pick pick_;
  Example example_;
  Signature signature_;
  Mesh mesh_;
  Tensors inputs_;
  std::string layouts_;
  Trial trial_;
};

}  // namespace

Trial try_op(const Op& op, Direction direction, std::uint32_t seed) { return OpTrial(op, direction, seed).run(); }

}  // namespace shardwright
