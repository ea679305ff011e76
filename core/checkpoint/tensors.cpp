#include "checkpoint/tensors.hpp"

#include <atomic>
#include <shardwright/values.hpp>
#include <shardwright/work.hpp>

#include "base/buffer.hpp"
#include "transfer/difference.hpp"

namespace shardwright {
namespace {

std::span<const std::byte> read_into(Buffer& buffer, const StateDict::Tensor& tensor, const Region& region) {
  const std::span<std::byte> bytes = buffer.take(bytes_of(tensor.dtype, count(region)));
  if (!bytes.empty()) tensor.source->read(region, bytes);
  return bytes;
}

}  // namespace

StoredParameters parameters_of(const StateDict& state) {
  StoredParameters stored;
  for (const StateDict::Tensor& tensor : state.tensors) {
    if (tensor.is_training_state) continue;
    const auto parameter = stored[tensor.name] = std::make_shared<Parameter>();
    parameter->name = tensor.name;
    parameter->dtype = tensor.dtype;
    parameter->source = tensor.source;
    for (const std::int64_t size : tensor.shape) parameter->dims.push_back({size});
  }
  return stored;
}

bool have_equal_values(const StateDict::Tensor& a, const StateDict::Tensor& b, Work& work) {
  if (a.shape != b.shape || (a.dtype != b.dtype && !(is_convertible(a.dtype) && is_convertible(b.dtype)))) return false;
  const Bands bands(a.shape, a.dtype);
  std::vector<std::array<Buffer, 2>> scratch(work.threads());
  std::atomic<bool> differ = false;
  parallel_for(static_cast<std::size_t>(bands.size()), work.threads(), [&](std::size_t number, std::size_t thread) {
    if (differ) return;
    const Region band = bands[static_cast<std::int64_t>(number)];
    const auto ours = read_into(scratch[thread][0], a, band);
    if (Difference::between(a.dtype, ours, b.dtype, read_into(scratch[thread][1], b, band)).elements > 0) differ = true;
    work.advance(0);
  });
  return !differ;
}

}  // namespace shardwright
