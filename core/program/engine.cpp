#include "program/engine.hpp"

#include <fmt/format.h>

#include <numeric>
#include <optional>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "program/lowering.hpp"

namespace shardwright {
namespace {

using Tensor = Signature::Tensor;
using Tensors = std::vector<const Tensor*>;
using Cuts = std::vector<Cut>;

/// No dim has more heads, groups or experts.
constexpr std::int64_t most_units = 1 << 16;

/// A plain dim of size 1 has no factor: it broadcasts, and there is nothing to cut.
int factor_at(const Tensor& tensor, std::size_t d) {
  return tensor.shape[d] == 1 && tensor.dims[d].units == 0 ? Signature::never_cut : tensor.dims[d].factor;
}

std::int64_t units_at(const Tensor& tensor, std::size_t d) {
  return tensor.dims[d].units > 0 ? tensor.dims[d].units : tensor.shape[d];
}

bool has_factor(const Tensor& tensor, int factor) {
  for (std::size_t d = 0; d < tensor.dims.size(); ++d) {
    if (factor_at(tensor, d) == factor) return true;
  }
  return false;
}

bool overlaps(const Cuts& cuts) {
  return std::ranges::any_of(cuts, [](const Cut& cut) { return std::ranges::any_of(cut.grain.parts, &Part::leaders); });
}

class Propagation {
 public:
  /// `results` are the tensors that the kernel writes: for a gradient, some of the signature's inputs.
  Propagation(const Signature& signature, const Request& request, Tensors results)
      : signature_(signature), request_(request), results_(std::move(results)) {}

  /// The claims made so far are those of weights.
  void close_pinned() { pinned_ = claims_.size(); }

  /// Each of the tensor's cut dims claims its factor and its axes, if both are still free.
  void start_from(const Tensor& tensor, const Spec& spec) {
    for (std::size_t d = 0; d < tensor.dims.size(); ++d) {
      const int factor = factor_at(tensor, d);
      if (factor == Signature::never_cut || spec.dims[d].empty() || claim_on(factor) != nullptr) continue;
      Cuts cuts = spec.dims[d];
      // A batch that yields its inner axis to a weight stays cut over the outer ones.
      std::vector<std::string>& axes = cuts.back().axes;
      while (axes.size() > 1 && is_taken(axes.back(), pinned_)) axes.pop_back();
      const bool is_free = std::ranges::none_of(cuts, [&](const Cut& cut) {
        return std::ranges::any_of(cut.axes, [&](const auto& axis) { return is_taken(axis); });
      });
      if (!is_free) continue;
      if (suits(factor, cuts)) {
        claims_.emplace_back(factor, std::move(cuts));
      } else if (std::optional<Cuts> same = restated(factor, cuts, tensor.shape[d])) {
        claims_.emplace_back(factor, std::move(*same));
      }
    }
  }

  /// By any of the first `claims` claims.
  bool is_taken(const std::string& axis, std::size_t claims = SIZE_MAX) const {
    return std::ranges::any_of(std::span(claims_).first(std::min(claims, claims_.size())), [&](const auto& claim) {
      return std::ranges::any_of(claim.second, [&](const Cut& cut) { return contains(cut.axes, axis); });
    });
  }

  Operand operand(const Tensor& tensor) const {
    Operand result{tensor.shape, Spec::replicated(tensor.shape.size())};
    for (std::size_t d = 0; d < tensor.dims.size(); ++d) {
      const Cuts* cuts = claim_on(factor_at(tensor, d));
      if (cuts == nullptr) continue;
      result.spec.dims[d] = *cuts;
      Part& part = result.spec.dims[d].front().grain.parts.front();
      if (tensor.dims[d].follows && part.units > 0 && units_at(tensor, d) % part.units != 0)
        part = {1, units_at(tensor, d), part.units, part.bundle};
    }
    return result;
  }

  Operand result(const Tensor& tensor) const {
    Operand made = operand(tensor);
    for (const auto& [factor, cuts] : claims_) {
      if (has_factor(tensor, factor)) continue;
      for (const Cut& cut : cuts) made.spec.partial.insert(made.spec.partial.end(), cut.axes.begin(), cut.axes.end());
    }
    std::ranges::sort(made.spec.partial);
    if (!made.spec.partial.empty() && request_.direction != Direction::gradient)
      made.spec.reduction = signature_.reduction;
    return made;
  }

 private:
  const Cuts* claim_on(int factor) const {
    const auto claim = std::ranges::find(claims_, factor, &std::pair<int, Cuts>::first);
    return claim == claims_.end() ? nullptr : &claim->second;
  }

  template <class Test>
  bool all_uses(int factor, Test test) const {
    for (const auto* side : {&signature_.inputs, &signature_.outputs}) {
      for (const Tensor& tensor : *side) {
        for (std::size_t d = 0; d < tensor.dims.size(); ++d) {
          if (factor_at(tensor, d) == factor && !test(tensor, d)) return false;
        }
      }
    }
    return true;
  }

  bool suits(int factor, const Cuts& cuts) const {
    const bool is_reduced =
        std::ranges::any_of(results_, [&](const Tensor* tensor) { return !has_factor(*tensor, factor); });
    // An index that two ranks hold would be counted twice.
    if (is_reduced && overlaps(cuts)) return false;
    // The mean of means is the mean only if all count as many.
    const bool must_be_even = signature_.reduction == Reduction::avg && !has_factor(signature_.outputs.front(), factor);
    std::int64_t size = 0;
    const bool all_alike = all_uses(factor, [&](const Tensor& tensor, std::size_t d) {
      if (size == 0) size = tensor.shape[d];
      return tensor.shape[d] == size && units_at(tensor, d) == size;
    });
    if (all_alike && !must_be_even) return true;

    // Otherwise the cut must fall at the same fractions of every dim.
    std::int64_t ways = 1;
    for (const Cut& cut : cuts) ways *= request_.mesh.size(cut.axes);
    if (std::ranges::all_of(cuts, [](const Cut& cut) { return cut.grain == Grain{}; })) {
      return all_uses(factor, [&](const Tensor& tensor, std::size_t d) { return units_at(tensor, d) % ways == 0; });
    }
    const Grain& grain = cuts.front().grain;
    const Part& part = grain.parts.front();
    if (cuts.size() > 1 || grain.parts.size() > 1 || part.units == 0 ||
        (must_be_even && (part.units % (ways * part.bundle) != 0 || part.leaders > 0)))
      return false;
    const bool may_follow = part.leaders == 0 && request_.direction != Direction::gradient;
    return all_uses(factor, [&](const Tensor& tensor, std::size_t d) {
      return units_at(tensor, d) % part.units == 0 || (tensor.dims[d].follows && may_follow);
    });
  }

  /// The same ranges in other units, which suit the factor. Over 2 ranks, 8 heads lie just as 4 groups of 2 do.
  std::optional<Cuts> restated(int factor, const Cuts& cuts, std::int64_t size) const {
    // A plain cut suits wherever it is even.
    if (std::ranges::all_of(cuts, [](const Cut& cut) { return cut.grain == Grain{}; })) return std::nullopt;
    std::int64_t common = size;
    all_uses(factor, [&](const Tensor& tensor, std::size_t d) {
      if (!tensor.dims[d].follows) common = std::gcd(common, units_at(tensor, d));
      return true;
    });
    for (std::int64_t units = std::min(common, most_units); units > 1; --units) {
      if (common % units != 0) continue;
      const Cuts other{{cut_axes({{cuts}}), {{{.units = units}}}}};
      if (suits(factor, other) && lie_alike({size}, {{cuts}}, {{other}}, request_.mesh)) return other;
    }
    return std::nullopt;
  }

  const Signature& signature_;
  const Request& request_;
  Tensors results_;
  std::vector<std::pair<int, Cuts>> claims_;
  std::size_t pinned_ = 0;
};

std::vector<Shape> shapes_of(const std::vector<Operand>& operands) {
  std::vector<Shape> shapes;
  shapes.reserve(operands.size());
  for (const Operand& operand : operands) shapes.push_back(operand.shape);
  return shapes;
}

Tensors all_of(const std::vector<Tensor>& tensors) {
  Tensors pointers;
  pointers.reserve(tensors.size());
  for (const Tensor& tensor : tensors) pointers.push_back(&tensor);
  return pointers;
}

void require_shapes(const std::vector<Operand>& given, const Tensors& expected, const char* what) {
  if (given.size() != expected.size())
    throw Error(fmt::format("expected {}, found {}", plural(std::ssize(expected), what), given.size()));
  for (std::size_t i = 0; i < given.size(); ++i) {
    if (given[i].shape == expected[i]->shape) continue;
    throw Error(fmt::format("{} {} has the shape {}, not {}", what, i, bracketed(given[i].shape),
                            bracketed(expected[i]->shape)));
  }
}

Inference outcome(const Propagation& propagation, const Tensors& operands, const Tensors& results) {
  Inference inference;
  inference.inputs.reserve(operands.size());
  for (const Tensor* tensor : operands) inference.inputs.push_back(propagation.operand(*tensor));
  for (const Tensor* tensor : results) inference.outputs.push_back(propagation.result(*tensor));
  return inference;
}

void keep_common_partial(const Request& request, const Propagation& propagation, Inference& inference) {
  const Spec& first = request.inputs.front().spec;
  for (const std::string& axis : first.partial) {
    const auto shares_it = [&](const Operand& input) {
      return input.spec.reduction == first.reduction && contains(input.spec.partial, axis);
    };
    if (propagation.is_taken(axis) || !std::ranges::all_of(request.inputs, shares_it)) continue;
    for (auto* side : {&inference.inputs, &inference.outputs}) {
      for (Operand& operand : *side) {
        operand.spec.partial.push_back(axis);
        operand.spec.reduction = first.reduction;
      }
    }
  }
}

Inference infer_gradient(const Op& op, const Request& request) {
  if (request.outputs.size() != 1) throw Error("a gradient request has one output: the incoming gradient");
  const Operand& incoming = request.outputs.front();
  const Signature signature =
      op.signature(op.input_shapes(shapes_of(request.inputs), incoming.shape, request.attributes), request.attributes);
  const Backward backward = op.backward(signature.inputs.size());
  Tensors operands;
  for (const std::size_t i : backward.saved)
    operands.push_back(i < signature.inputs.size() ? &signature.inputs[i]
                                                   : &signature.outputs.at(i - signature.inputs.size()));
  require_shapes(request.inputs, operands, "saved tensor");
  operands.push_back(&signature.outputs.at(backward.incoming));
  require_shapes(request.outputs, {operands.back()}, "gradient");
  Tensors results;
  for (const std::size_t i : backward.produced) results.push_back(&signature.inputs.at(i));
  // Nothing goes back through ids.
  if (operands.back()->dtype != DType::f32) results.clear();

  Propagation propagation(signature, request, results);
  propagation.start_from(*operands.back(), incoming.spec);
  for (std::size_t i = 0; i < request.inputs.size(); ++i) propagation.start_from(*operands[i], request.inputs[i].spec);
  return outcome(propagation, operands, results);
}

}  // namespace

void require_sound(const Operand& operand) {
  if (operand.spec.dims.size() != operand.shape.size()) {
    throw Error(
        fmt::format("the spec {} does not fit the shape {}", to_string(operand.spec), bracketed(operand.shape)));
  }
  std::vector<std::string> axes = cut_axes(operand.spec);
  axes.insert(axes.end(), operand.spec.partial.begin(), operand.spec.partial.end());
  std::ranges::sort(axes);
  if (const auto twice = std::ranges::adjacent_find(axes); twice != axes.end())
    throw Error(fmt::format("one tensor uses mesh axis {} twice", *twice));
}

Inference infer_by_factors(const Op& op, const Request& request) {
  for (const auto* side : {&request.inputs, &request.outputs}) std::ranges::for_each(*side, require_sound);
  if (request.direction == Direction::gradient) return infer_gradient(op, request);

  const Signature signature = op.signature(shapes_of(request.inputs), request.attributes);
  const Tensors inputs = all_of(signature.inputs);
  const Tensors outputs = all_of(signature.outputs);
  require_shapes(request.inputs, inputs, "input");
  Propagation propagation(signature, request, outputs);
  if (request.direction == Direction::reverse) {
    require_shapes(request.outputs, outputs, "output");
    for (std::size_t i = 0; i < outputs.size(); ++i) propagation.start_from(*outputs[i], request.outputs[i].spec);
    return outcome(propagation, inputs, outputs);
  }
  for (const bool pinned : {true, false}) {
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (request.inputs[i].pinned == pinned) propagation.start_from(*inputs[i], request.inputs[i].spec);
    }
    if (pinned) propagation.close_pinned();
  }
  Inference inference = outcome(propagation, inputs, outputs);
  if (signature.keeps_partial) keep_common_partial(request, propagation, inference);
  return inference;
}

}  // namespace shardwright
