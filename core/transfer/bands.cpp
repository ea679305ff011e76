#include "transfer/bands.hpp"

#include <algorithm>
#include <shardwright/checked.hpp>

namespace shardwright {

Bands::Bands(Shape shape, DType dtype, std::int64_t band_bytes) : shape_(std::move(shape)), dtype_(dtype) {
  if (count(shape_) == 0) size_ = 0;
  if (shape_.empty() || size_ == 0) return;
  const std::int64_t most = band_bytes * 8 / bits_of(dtype);
  std::int64_t row = count(shape_) / shape_[0];
  // Elements narrower than a byte are divided only where a byte ends.
  const auto whole_bytes = [&](std::int64_t elements) { return elements * bits_of(dtype) % 8 == 0; };
  while (row > most && whole_bytes(row)) {
    size_ *= shape_[dim_];
    row /= shape_[++dim_];
  }
  step_ = std::max<std::int64_t>(1, most / row);
  while (!whole_bytes(step_ * row)) ++step_;
  size_ *= ceil_divide(shape_[dim_], step_);
}

Region Bands::operator[](std::int64_t number) const {
  Region band = whole(shape_);
  if (shape_.empty()) return band;
  const std::int64_t steps = ceil_divide(shape_[dim_], step_);
  const std::int64_t begin = number % steps * step_;
  band[dim_] = {{begin, std::min(shape_[dim_], begin + step_)}};
  number /= steps;
  for (std::size_t d = dim_; d-- > 0; number /= shape_[d]) band[d] = {{number % shape_[d], number % shape_[d] + 1}};
  return band;
}

bool may_meet(const Region& a, const Region& b) {
  for (std::size_t d = 0; d < a.size(); ++d) {
    if (a[d].empty() || b[d].empty() || a[d].back().end <= b[d].front().begin || b[d].back().end <= a[d].front().begin)
      return false;
  }
  return true;
}

}  // namespace shardwright
