// Tensors are streamed in bands: boxes that are contiguous in row-major order and small enough to stay in cache.
// Whatever part of a band a piece holds is contiguous in that piece too. So a band costs one read for each
// source piece and one write for each target piece, in any two layouts, and no byte is read twice.
#pragma once

#include <functional>
#include <shardwright/dtype.hpp>
#include <shardwright/region.hpp>
#include <vector>

#include "base/work.hpp"

namespace shardwright {

class Bands {
 public:
  /// Two of these fit a core's L2 cache.
  static constexpr std::int64_t usual_bytes = 256 << 10;

  Bands(Shape shape, DType dtype, std::int64_t band_bytes = usual_bytes);

  std::int64_t size() const { return size_; }
  Region operator[](std::int64_t number) const;
  DType dtype() const { return dtype_; }
  std::int64_t total_bytes() const { return bytes_of(dtype_, count(shape_)); }

 private:
  Shape shape_;
  DType dtype_;
  /// A band takes `step_` indices of this dim, one of each dim before it, and all of those after.
  std::size_t dim_ = 0;
  std::int64_t step_ = 1;
  std::int64_t size_ = 1;
};

/// Calls `visit(tensor, band, thread)` for every band of every tensor, in parallel, reporting progress.
void for_each_band(const std::vector<Bands>& tensors, const std::string& task, Work& work,
                   const std::function<void(std::size_t, const Region&, std::size_t)>& visit);

/// A quick test that spares intersecting most pieces with most bands. It may say yes wrongly, but never no.
bool may_meet(const Region& a, const Region& b);

}  // namespace shardwright
