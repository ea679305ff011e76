#include "transfer/magnitude.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <shardwright/values.hpp>

namespace shardwright {
namespace {

/// Without their signs, floats compare as their bits do, and NaN is above infinity.
template <class Bits>
float largest_by_bits(DType dtype, std::span<const std::byte> values) {
  // A loop of a fixed length becomes vector instructions on any processor.
  constexpr std::size_t at_once = 512;
  Bits largest = 0;
  const auto take = [&](const std::byte* first) {
    Bits own = 0;
    for (std::size_t i = 0; i < at_once; ++i) {
      Bits bits = 0;
      std::memcpy(&bits, first + i * sizeof bits, sizeof bits);
      own = std::max(own, static_cast<Bits>(bits & std::numeric_limits<Bits>::max()));
    }
    largest = std::max(largest, own);
  };
  std::array<std::byte, at_once * sizeof(Bits)> rest{};
  for (; values.size() >= rest.size(); values = values.subspan(rest.size())) take(values.data());
  std::ranges::copy(values, rest.begin());
  take(rest.data());
  float result = 0;
  convert(dtype, std::as_bytes(std::span(&largest, 1)), DType::f32, std::as_writable_bytes(std::span(&result, 1)));
  return result;
}

}  // namespace

float largest_magnitude(DType dtype, std::span<const std::byte> values) {
  return dtype == DType::f32 ? largest_by_bits<std::int32_t>(dtype, values)
                             : largest_by_bits<std::int16_t>(dtype, values);
}

}  // namespace shardwright
