#include "checkpoint/namings/shift.hpp"

#include <fmt/format.h>

#include <cmath>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>
#include <shardwright/values.hpp>

namespace shardwright {
namespace {

constexpr std::int64_t max_shifted_elements = 1 << 20;

class BytesSource final : public Source {
 public:
  BytesSource(DType dtype, Shape shape, std::string bytes)
      : dtype_(dtype), shape_(std::move(shape)), bytes_(std::move(bytes)) {}

  void read(const Region& region, std::span<std::byte> out) const override {
    copy_region(region, dtype_, whole(shape_), std::as_bytes(std::span(bytes_)), region, out);
  }

 private:
  DType dtype_;
  Shape shape_;
  std::string bytes_;
};

std::vector<double> sums_of(const std::string& name, DType dtype, const Shape& shape, const Source& source,
                            double addend) {
  if ((!is_convertible(dtype) && dtype != DType::f64) || count(shape) > max_shifted_elements) {
    throw Error(fmt::format("cannot add {} to {}", addend, name),
                {.cause = fmt::format("it is {} {}, and no small tensor of floats", name_of(dtype), bracketed(shape))});
  }
  std::vector<std::byte> bytes(static_cast<std::size_t>(bytes_of(dtype, count(shape))));
  source.read(whole(shape), bytes);
  std::vector<double> sums;
  for (std::int64_t i = 0; i < count(shape); ++i)
    sums.push_back(number_at(dtype, bytes.data(), i).value_or(0) + addend);
  return sums;
}

std::string bytes_as(DType dtype, const std::vector<double>& values) {
  std::string bytes(static_cast<std::size_t>(bytes_of(dtype, std::ssize(values))), '\0');
  const std::span<std::byte> out = std::as_writable_bytes(std::span(bytes));
  const std::vector<float> floats(values.begin(), values.end());
  if (dtype == DType::f64 || dtype == DType::f32) {
    std::ranges::copy(dtype == DType::f64 ? std::as_bytes(std::span(values)) : std::as_bytes(std::span(floats)),
                      out.begin());
  } else {
    convert(DType::f32, std::as_bytes(std::span(floats)), dtype, out);
  }
  return bytes;
}

bool holds_exactly(DType dtype, const std::vector<double>& values) {
  const std::string bytes = bytes_as(dtype, values);
  for (std::size_t i = 0; i < values.size(); ++i) {
    const auto held = number_at(dtype, std::as_bytes(std::span(bytes)).data(), static_cast<std::int64_t>(i));
    if (held != values[i] && !std::isnan(values[i])) return false;
  }
  return true;
}

}  // namespace

void shift_stored(const std::shared_ptr<const OpenCheckpoint>& files, double plus, DType usual, StoredTensor& tensor,
                  Account& account) {
  // Any work that needs a tensor with a gap fails, and names the missing file.
  if (tensor.pieces.empty() || coverage_of(tensor).gap) return;
  const auto sums = sums_of(tensor.name, tensor.dtype, tensor.shape, StoredSource(files, tensor, {}), plus);
  const DType own = tensor.dtype == DType::f64 ? usual : tensor.dtype;
  tensor.dtype = holds_exactly(own, sums) ? own : DType::f32;
  tensor.pieces = {
      {.region = whole(tensor.shape), .file = tensor.pieces.front().file, .literal = bytes_as(tensor.dtype, sums)}};
  account.change(tensor.name, fmt::format("the trainer stores it less {}, which is added{}", plus,
                                          holds_exactly(own, sums) ? "" : " in f32"));
}

void shift_for_storing(double plus, StateDict::Tensor& tensor, Account& account) {
  const auto sums = sums_of(tensor.name, tensor.dtype, tensor.shape, *tensor.source, -plus);
  const bool is_exact = holds_exactly(tensor.dtype, sums);
  if (!is_exact) tensor.dtype = DType::f64;
  tensor.source = source_of_bytes(tensor.dtype, tensor.shape, bytes_as(tensor.dtype, sums));
  account.change(tensor.name,
                 fmt::format("the trainer stores it less {}{}", plus, is_exact ? "" : ", which is exact only in f64"));
}

std::shared_ptr<const Source> source_of_bytes(DType dtype, Shape shape, std::string bytes) {
  return std::make_shared<BytesSource>(dtype, std::move(shape), std::move(bytes));
}

}  // namespace shardwright
