#include "transfer/runs.hpp"

#include <cstring>

namespace shardwright {
namespace {

/// local_index() for ascending indices, without starting over for each.
class Cursor {
 public:
  explicit Cursor(const Ranges& ranges) : range_(ranges.begin()) {}

  std::int64_t local(std::int64_t index) {
    for (; range_->end <= index; ++range_) before_ += range_->size();
    return before_ + index - range_->begin;
  }

 private:
  Ranges::const_iterator range_;
  std::int64_t before_ = 0;
};

/// A matrix, a few columns at a time, so that the lines which it reads across stay in the cache.
template <class Level, class Width>
void copy_in_strips(const Level& rows, const Level& columns, const std::byte* from, std::byte* to, Width width) {
  constexpr std::int64_t strip = 32;
  const std::int64_t from_step = columns.from_stride * width;
  const std::int64_t to_step = columns.to_stride * width;
  for (std::int64_t first = 0; first < columns.runs.front().size; first += strip) {
    const std::int64_t last = std::min(first + strip, columns.runs.front().size);
    for (std::int64_t row = 0; row < rows.runs.front().size; ++row) {
      const std::byte* source = from + row * rows.from_stride * width;
      std::byte* target = to + row * rows.to_stride * width;
      for (std::int64_t i = first; i < last; ++i) std::memcpy(target + i * to_step, source + i * from_step, width);
    }
  }
}

constexpr std::int64_t move_bytes = 16;
constexpr std::int64_t max_short_row_bytes = 128;

/// A narrow cut of columns. A call for each row would take longer than moving its bytes.
void copy_short_rows(std::int64_t rows, std::int64_t row_bytes, const std::byte* from, std::int64_t from_step,
                     std::byte* to, std::int64_t to_step) {
  const std::int64_t last = row_bytes - move_bytes;
  for (std::int64_t row = 0; row < rows; ++row) {
    const std::byte* source = from + row * from_step;
    std::byte* target = to + row * to_step;
    for (std::int64_t at = 0; at < last; at += move_bytes) std::memcpy(target + at, source + at, move_bytes);
    std::memcpy(target + last, source + last, move_bytes);
  }
}

}  // namespace

Shape dense_strides(const Region& region) {
  Shape strides(region.size(), 1);
  for (std::size_t d = region.size(); d-- > 1;) strides[d - 1] = strides[d] * count(region[d]);
  return strides;
}

Runs::Runs(const Region& what, const Region& from, const Region& to, const Shape& from_strides)
    : inner_{{0, 0, 1}}, from_span_{0, 1}, to_span_{0, 1} {
  const Shape from_steps = from_strides.empty() ? dense_strides(from) : from_strides;
  const Shape to_steps = dense_strides(to);
  for (std::size_t d = what.size(); d-- > 0;) {
    Level level{{}, from_steps[d], to_steps[d]};
    Cursor in_from(from[d]);
    Cursor in_to(to[d]);
    for (const Range& range : what[d])
      level.runs.push_back({in_from.local(range.begin), in_to.local(range.begin), range.size()});

    const Run first = level.runs.front();
    const Run last = level.runs.back();
    from_span_.begin += first.from * level.from_stride;
    from_span_.end += (last.from + last.size - 1) * level.from_stride;
    to_span_.begin += first.to * level.to_stride;
    to_span_.end += (last.to + last.size - 1) * level.to_stride;

    const Run row = inner_.front();
    if (is_single() && level.from_stride == row.size && level.to_stride == row.size) {
      // Rows follow each other on both sides, so this dim only makes the runs longer.
      inner_.clear();
      for (const Run& run : level.runs)
        inner_.push_back({row.from + run.from * row.size, row.to + run.to * row.size, run.size * row.size});
    } else if (count(what[d]) == 1) {
      for (Run& run : inner_)
        run = {run.from + first.from * level.from_stride, run.to + first.to * level.to_stride, run.size};
    } else {
      outer_.insert(outer_.begin(), std::move(level));
    }
  }
}

void Runs::copy(DType dtype, std::span<const std::byte> from, std::span<std::byte> to) const {
  const std::int64_t bits = bits_of(dtype);
  // Transposing moves elements one by one, which a copy of a known size does several times faster.
  const auto one_by_one = [&](auto width) {
    const auto move = [&](Run run) {
      std::memcpy(to.data() + run.to * width, from.data() + (run.from - from_span_.begin) * width, width);
    };
    if (outer_.size() != 2 || outer_[0].runs.size() != 1 || outer_[1].runs.size() != 1) return for_each(move);
    copy_in_strips(outer_[0], outer_[1], from.data(), to.data() + to_span_.begin * width, width);
  };
  if (inner_.size() == 1 && inner_.front().size == 1) {
    if (bits == 16) return one_by_one(std::integral_constant<std::int64_t, 2>());
    if (bits == 32) return one_by_one(std::integral_constant<std::int64_t, 4>());
  }
  const auto bytes = [&](std::int64_t elements) {
    return bits % 8 == 0 ? elements * (bits / 8) : bytes_of(dtype, elements);
  };
  if (bits % 8 == 0 && inner_.size() == 1 && outer_.size() == 1 && outer_[0].runs.size() == 1) {
    if (const std::int64_t row = bytes(inner_[0].size); row >= move_bytes && row <= max_short_row_bytes) {
      return copy_short_rows(outer_[0].runs[0].size, row, from.data(), bytes(outer_[0].from_stride),
                             to.data() + bytes(to_span_.begin), bytes(outer_[0].to_stride));
    }
  }
  for_each([&](Run run) {
    std::memcpy(to.data() + bytes(run.to), from.data() + bytes(run.from - from_span_.begin),
                static_cast<std::size_t>(bytes(run.size)));
  });
}

void copy_region(const Region& what, DType dtype, const Region& from_region, std::span<const std::byte> from,
                 const Region& to_region, std::span<std::byte> to) {
  if (count(what) == 0) return;
  const Runs runs(what, from_region, to_region);
  runs.copy(dtype, elements_of(from, dtype, runs.from_span()), to);
}

}  // namespace shardwright
