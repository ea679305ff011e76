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
  Region row = whole(tensor.shape);
  std::vector<std::byte> bytes;
  std::int64_t end = tensor.shape.front();
  for (; end > first; --end) {
    row.front() = {{end - 1, end}};
    bytes.resize(static_cast<std::size_t>(bytes_of(tensor.dtype, count(row))));
    if (!bytes.empty()) tensor.source->read(row, bytes);
    if (std::ranges::any_of(bytes, [](std::byte one) { return one != std::byte{0}; })) break;
  }
  return std::max(end, first);
}

}  // namespace shardwright::huggingface
