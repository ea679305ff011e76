#include "tensors.hpp"

#include <algorithm>
#include <map>

namespace shardwright::huggingface {

std::optional<DType> main_dtype(const StateDict& state) {
  std::map<DType, double> elements;
  for (const StateDict::Tensor& tensor : state.tensors) {
    if (!tensor.is_training_state && is_convertible(tensor.dtype))
      elements[tensor.dtype] += static_cast<double>(count(tensor.shape));
  }
  if (elements.empty()) return std::nullopt;
  return std::ranges::max_element(elements, {}, [](const auto& entry) { return entry.second; })->first;
}

std::int64_t start_of_zero_rows(const StateDict::Tensor& tensor, std::int64_t first) {
  constexpr std::int64_t max_step_bytes = 4 << 20;
  Region rows = whole(tensor.shape);
  std::vector<std::byte> bytes;
  std::int64_t end = tensor.shape.front();
  // Most tables end in a row that is not zero, and some in hundreds that are.
  for (std::int64_t step = 1; end > first; step *= std::ssize(bytes) < max_step_bytes / 4 ? 4 : 1) {
    const std::int64_t begin = std::max(first, end - step);
    rows.front() = {{begin, end}};
    bytes.resize(static_cast<std::size_t>(bytes_of(tensor.dtype, count(rows))));
    if (bytes.empty()) return first;
    tensor.source->read(rows, bytes);
    const auto last = std::find_if(bytes.rbegin(), bytes.rend(), [](std::byte one) { return one != std::byte{0}; });
    if (last != bytes.rend()) return end - (last - bytes.rbegin()) / (std::ssize(bytes) / (end - begin));
    end = begin;
  }
  return std::max(end, first);
}

}  // namespace shardwright::huggingface
