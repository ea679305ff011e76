#include "checkpoint/tensors.hpp"

#include <atomic>
#include <shardwright/values.hpp>
#include <shardwright/work.hpp>

#include "base/buffer.hpp"
#include "transfer/difference.hpp"
#include "transfer/streaming.hpp"

namespace shardwright {
namespace {

std::span<const std::byte> read_into(Buffer& buffer, const StateDict::Tensor& tensor, const Region& region) {
  const std::span<std::byte> bytes = buffer.take(bytes_of(tensor.dtype, count(region)));
  if (!bytes.empty()) tensor.source->read(region, bytes);
  return bytes;
}

}  // namespace

std::shared_ptr<Parameter> parameter_of(const StateDict::Tensor& tensor) {
  auto parameter = std::make_shared<Parameter>();
  parameter->name = tensor.name;
  parameter->dtype = tensor.dtype;
  parameter->source = tensor.source;
  parameter->dims.reserve(tensor.shape.size());
  for (const std::int64_t size : tensor.shape) parameter->dims.push_back({size});
  return parameter;
}

StoredParameters parameters_of(const StateDict& state) {
  StoredParameters stored;
  for (const StateDict::Tensor& tensor : state.tensors) {
    if (!tensor.is_training_state) stored[tensor.name] = parameter_of(tensor);
  }
  return stored;
}

bool have_equal_values(const StateDict::Tensor& a, const StateDict::Tensor& b, Work& work) {
  if (a.shape != b.shape || (a.dtype != b.dtype && !(is_convertible(a.dtype) && is_convertible(b.dtype)))) return false;
  const Bands bands(a.shape, a.dtype);
  std::vector<std::array<Buffer, 2>> scratch(work.threads());
  std::atomic<bool> differ = false;
  const auto compare = [&](const Region& band, std::size_t thread) {
    const auto ours = read_into(scratch[thread][0], a, band);
    if (Difference::between(a.dtype, ours, b.dtype, read_into(scratch[thread][1], b, band)).elements > 0) differ = true;
  };
  // Unrelated tensors differ at once, and nothing should have been fetched ahead for them.
  if (bands.size() > 0) compare(bands[0], 0);
  if (differ || bands.size() <= 1) return !differ;
  const auto is_due = [&, first = bands[0]](const Region& band) { return !differ && band != first; };
  const auto expect = [&](std::size_t /*tensor*/, const Region& band, ReadPlan& plan) {
    if (differ) return;
    a.source->expect(band, plan);
    b.source->expect(band, plan);
  };
  const auto visit = [&](std::size_t /*tensor*/, const Region& band, std::size_t thread) {
    if (is_due(band)) compare(band, thread);
  };
  for_each_band({bands}, {"", expect, visit}, work);
  return !differ;
}

}  // namespace shardwright
