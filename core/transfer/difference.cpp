#include "transfer/difference.hpp"

#include <fmt/format.h>

#include <cmath>
#include <cstring>
#include <limits>
#include <shardwright/text.hpp>
#include <shardwright/values.hpp>

namespace shardwright {

Difference Difference::between(DType a_dtype, std::span<const std::byte> a, DType b_dtype,
                               std::span<const std::byte> b) {
  constexpr double nan = std::numeric_limits<double>::quiet_NaN();
  const bool same_dtype = a_dtype == b_dtype;
  Difference difference;
  if (a.empty() || (same_dtype && std::memcmp(a.data(), b.data(), a.size()) == 0)) return difference;
  if (!number_at(a_dtype, a.data(), 0) || !number_at(b_dtype, b.data(), 0)) {
    for (std::size_t i = 0; i < a.size(); ++i) difference.elements += !same_dtype || a[i] != b[i] ? 1 : 0;
    difference.largest = nan;
    return difference;
  }
  const std::int64_t width = bits_of(a_dtype) / 8;
  for (std::int64_t i = 0; i < std::ssize(a) / width; ++i) {
    if (same_dtype && std::memcmp(a.data() + i * width, b.data() + i * width, static_cast<std::size_t>(width)) == 0)
      continue;
    const double x = number_at(a_dtype, a.data(), i).value_or(nan);
    const double y = number_at(b_dtype, b.data(), i).value_or(nan);
    if (x == 0 && y == 0 && std::signbit(x) != std::signbit(y)) {
      ++difference.zero_signs;
    } else if (same_dtype || (x != y && !(std::isnan(x) && std::isnan(y)))) {
      // Two 64-bit integers may differ and still be one double.
      difference += {1, x == y ? 1 : std::fabs(x - y)};
    }
  }
  return difference;
}

Difference& Difference::operator+=(const Difference& other) {
  elements += other.elements;
  zero_signs += other.zero_signs;
  if (std::isnan(other.largest) || other.largest > largest) largest = other.largest;
  return *this;
}

std::string to_string(const Difference& difference) {
  const std::string text = plural(difference.elements, "element") + (difference.elements == 1 ? " differs" : " differ");
  if (std::isnan(difference.largest)) return text + ", and the difference is not a number";
  return fmt::format("{}, and the largest difference is {:.6g}", text, difference.largest);
}

}  // namespace shardwright
