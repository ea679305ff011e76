
#include <numeric>
#include <shardwright/error.hpp>
#include <shardwright/op.hpp>

#include "program/engine.hpp"
#include "program/rule_text.hpp"

namespace shardwright {
Op::Op(std::string rule) : rule_(std::move(rule)) {
  // A slip in the line shows at registration, not at first use.
  if (!rule_.empty())
    factors(rule_, Op::example([](std::int64_t least, std::int64_t /*most*/) { return least; }).inputs);
}

Op::~Op() = default;

Signature Op::signature(const std::vector<Shape>& inputs, const Data& /*attributes*/) const {
  return factors(rule_, inputs);
}
Inference Op::infer(const Request& request) const { return infer_by_factors(*this, request); }

Example Op::example(const Pick& pick) const {
  if (rule_.empty()) throw Error("it has neither a one-line rule nor an example()");
  Shape leading(static_cast<std::size_t>(pick(0, 2)));
  for (std::int64_t& size : leading) size = pick(1, 6);
  std::map<std::string_view, std::int64_t> sizes;
  Example example;
  for (const RuleText::Tensor& tensor : RuleText(rule_).inputs) {
    Shape& shape = example.inputs.emplace_back(tensor.has_leading ? leading : Shape{});
    for (const std::string_view name : tensor.names) shape.push_back(sizes.try_emplace(name, pick(1, 8)).first->second);
  }
  return example;
}

Backward Op::backward(std::size_t inputs) const {
  std::vector<std::size_t> all(inputs);
  std::iota(all.begin(), all.end(), 0);
  return {all, all};
}

std::vector<Shape> Op::input_shapes(const std::vector<Shape>& saved, const Shape& /*incoming*/,
                                    const Data& /*attributes*/) const {
  return saved;
}

bool Op::reaches(std::size_t /*input*/, const Data& /*attributes*/) const { return true; }

bool Op::gradient(const Kernel& /*kernel*/) const { return false; }

Cost Op::cost(const Kernel& kernel) const {
  Cost cost{.kept = backward(kernel.inputs.size()).saved};
  for (const auto* side : {&kernel.inputs, &kernel.outputs}) {
    for (const Array& array : *side) cost.elements += static_cast<double>(count(array.shape));
  }
  return cost;
}

}  // namespace shardwright
