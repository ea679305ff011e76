// The contiguous runs that carry a region from one array to another. Every copy in the project is made of these.
#pragma once

#include <algorithm>
#include <cstddef>
#include <shardwright/dtype.hpp>
#include <shardwright/region.hpp>
#include <span>
#include <vector>

namespace shardwright {

/// Row-major strides, in elements, of an array that holds `region`.
Shape dense_strides(const Region& region);

class Runs {
 public:
  /// Counted in elements.
  struct Run {
    std::int64_t from;
    std::int64_t to;
    std::int64_t size;
  };

  /// The arrays hold `from` and `to`, and both contain `what`, which is not empty. Empty strides mean dense.
  Runs(const Region& what, const Region& from, const Region& to, const Shape& from_strides = {});

  bool is_single() const { return outer_.empty() && inner_.size() == 1; }
  std::int64_t shortest() const { return std::ranges::min(inner_, {}, &Run::size).size; }
  /// The stretches of the two arrays that the runs lie within.
  Range from_span() const { return from_span_; }
  Range to_span() const { return to_span_; }

  template <class Visit>
  void for_each(Visit&& visit) const {
    walk(0, 0, 0, visit);
  }

  /// `from` starts at the first element of from_span(); `to` is the whole array.
  void copy(DType dtype, std::span<const std::byte> from, std::span<std::byte> to) const;

 private:
  struct Level {
    std::vector<Run> runs;
    std::int64_t from_stride;
    std::int64_t to_stride;
  };

  template <class Visit>
  void walk(std::size_t depth, std::int64_t from, std::int64_t to, Visit& visit) const {
    if (depth == outer_.size()) {
      for (const Run& run : inner_) visit(Run{from + run.from, to + run.to, run.size});
      return;
    }
    const Level& level = outer_[depth];
    for (const Run& run : level.runs) {
      for (std::int64_t i = 0; i < run.size; ++i) {
        walk(depth + 1, from + (run.from + i) * level.from_stride, to + (run.to + i) * level.to_stride, visit);
      }
    }
  }

  std::vector<Level> outer_;
  std::vector<Run> inner_;
  Range from_span_;
  Range to_span_;
};

/// Copies `what` between two dense arrays, given whole.
void copy_region(const Region& what, DType dtype, const Region& from_region, std::span<const std::byte> from,
                 const Region& to_region, std::span<std::byte> to);

/// The bytes of a stretch of elements.
template <class Byte>
std::span<Byte> elements_of(std::span<Byte> array, DType dtype, Range elements) {
  return array.subspan(static_cast<std::size_t>(bytes_of(dtype, elements.begin)),
                       static_cast<std::size_t>(bytes_of(dtype, elements.size())));
}

}  // namespace shardwright
