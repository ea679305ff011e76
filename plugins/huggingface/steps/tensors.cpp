#include "tensors.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <shardwright/text.hpp>

namespace shardwright::huggingface {

const char* torch_name(DType dtype) {
  if (dtype == DType::f32) return "float32";
  return dtype == DType::f16 ? "float16" : "bfloat16";
}

std::optional<DType> main_dtype(const StateDict& state) {
  std::map<DType, double> elements;
  for (const StateDict::Tensor& tensor : state.tensors) {
    if (!tensor.is_training_state && contains(std::array{DType::f32, DType::bf16, DType::f16}, tensor.dtype))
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
