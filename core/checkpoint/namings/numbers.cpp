#include "checkpoint/namings/numbers.hpp"

#include <fmt/format.h>

#include <cmath>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>
#include <shardwright/values.hpp>

#include "transfer/runs.hpp"

namespace shardwright {
namespace {

constexpr std::int64_t max_numbers = 1 << 22;

class ComputedSource final : public Source {
 public:
  ComputedSource(DType dtype, Shape shape, std::function<Numbers()> values)
      : dtype_(dtype), shape_(std::move(shape)), values_(std::move(values)) {}

  void read(const Region& region, std::span<std::byte> out) const override {
    if (out.empty()) return;
    const std::string bytes = bytes_as(dtype_, values_());
    copy_region(region, dtype_, whole(shape_), std::as_bytes(std::span(bytes)), region, out);
  }

 private:
  DType dtype_;
  Shape shape_;
  std::function<Numbers()> values_;
};

template <class Number>
std::string bytes_of_each(const Numbers& values) {
  std::vector<Number> held;
  held.reserve(values.size());
  for (const double value : values) {
    // A file can hold anything, and converting what does not fit an integer is undefined.
    const bool fits = !std::is_integral_v<Number> || std::fabs(value) < double(std::numeric_limits<Number>::max());
    held.push_back(fits ? static_cast<Number>(value) : Number{0});
  }
  return {reinterpret_cast<const char*>(held.data()), held.size() * sizeof(Number)};
}

Numbers numbers_of_bytes(DType dtype, std::span<const std::byte> bytes, std::int64_t size) {
  Numbers values;
  values.reserve(static_cast<std::size_t>(size));
  for (std::int64_t i = 0; i < size; ++i) values.push_back(number_at(dtype, bytes.data(), i).value_or(0));
  return values;
}

}  // namespace

void require_numbers(const std::string& name, DType dtype, const Shape& shape) {
  if ((is_convertible(dtype) || contains(std::array{DType::f64, DType::i32, DType::i64}, dtype)) &&
      count(shape) <= max_numbers)
    return;
  throw Error(fmt::format("cannot compute with {}", name),
              {.cause = fmt::format("it is {} {}, and no small tensor of numbers", name_of(dtype), bracketed(shape))});
}

Numbers numbers_in(const StateDict::Tensor& tensor) {
  require_numbers(tensor.name, tensor.dtype, tensor.shape);
  std::vector<std::byte> bytes(static_cast<std::size_t>(bytes_of(tensor.dtype, count(tensor.shape))));
  if (!bytes.empty()) tensor.source->read(whole(tensor.shape), bytes);
  return numbers_of_bytes(tensor.dtype, bytes, count(tensor.shape));
}

std::string bytes_as(DType dtype, const Numbers& values) {
  if (dtype == DType::f64) return bytes_of_each<double>(values);
  if (dtype == DType::i32) return bytes_of_each<std::int32_t>(values);
  if (dtype == DType::i64) return bytes_of_each<std::int64_t>(values);
  std::string floats = bytes_of_each<float>(values);
  if (dtype == DType::f32) return floats;
  std::string bytes(static_cast<std::size_t>(bytes_of(dtype, std::ssize(values))), '\0');
  convert(DType::f32, std::as_bytes(std::span(floats)), dtype, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

Numbers rounded_to(DType dtype, const Numbers& values) {
  const std::string bytes = bytes_as(dtype, values);
  return numbers_of_bytes(dtype, std::as_bytes(std::span(bytes)), std::ssize(values));
}

bool holds_exactly(DType dtype, const Numbers& values) {
  return std::ranges::equal(rounded_to(dtype, values), values,
                            [](double held, double value) { return held == value || std::isnan(value); });
}

StateDict::Tensor computed_tensor(std::string name, DType dtype, Shape shape, std::function<Numbers()> values) {
  require_numbers(name, dtype, shape);
  auto source = std::make_shared<ComputedSource>(dtype, shape, std::move(values));
  return {std::move(name), dtype, std::move(shape), std::move(source)};
}

}  // namespace shardwright
