#include "checkpoint/namings/view.hpp"

#include <cstring>
#include <shardwright/checked.hpp>

#include "base/buffer.hpp"
#include "transfer/runs.hpp"

namespace shardwright {
namespace {

/// The part of a segment that lies in a range of stored rows.
Segment within(const Segment& segment, Range stored) {
  const auto rows_before = [&](std::int64_t row) {
    return std::clamp<std::int64_t>(ceil_divide(row - segment.stored, segment.step), 0, segment.size);
  };
  const std::int64_t first = rows_before(stored.begin);
  return {segment.logical + first, segment.stored + first * segment.step, rows_before(stored.end) - first,
          segment.step};
}

}  // namespace

std::vector<Piece> pieces_through(const View& view, const StoredTensor& stored) {
  const std::size_t dim = view.place.size();
  const auto from_rows = static_cast<std::ptrdiff_t>(dim);
  std::vector<Piece> pieces;
  for (const Piece& piece : stored.pieces) {
    const auto holds = [&](std::size_t d) {
      return local_index(piece.region[d], view.place[d] + 1) > local_index(piece.region[d], view.place[d]);
    };
    std::size_t held = 0;
    while (held < dim && holds(held)) ++held;
    if (held < dim) continue;
    const Shape strides = piece.strides.empty() ? dense_strides(piece.region) : piece.strides;
    std::int64_t start = 0;
    for (std::size_t d = 0; d < dim; ++d) start += local_index(piece.region[d], view.place[d]) * strides[d];
    for (const Range& range : piece.region[dim]) {
      for (const Segment& all : view.rows) {
        const Segment rows = within(all, range);
        if (rows.size <= 0) continue;
        const std::int64_t first = start + local_index(piece.region[dim], rows.stored) * strides[dim];
        Piece& part = pieces.emplace_back(Piece{Region(piece.region.begin() + from_rows, piece.region.end()),
                                                piece.file, piece.offset_bytes + bytes_of(stored.dtype, first),
                                                Shape(strides.begin() + from_rows, strides.end())});
        part.region.front() = {{rows.logical, rows.logical + rows.size}};
        part.strides.front() *= rows.step;
        if (view.is_transposed) {
          std::ranges::reverse(part.region);
          std::ranges::reverse(part.strides);
        }
      }
    }
  }
  return pieces;
}

void ViewedSource::add(View view, std::shared_ptr<const Source> source) {
  const Shape place = view.place;
  parts_[place].push_back({std::move(view), std::move(source)});
}

void ViewedSource::read(const Region& region, std::span<std::byte> out) const {
  Shape place;
  if (!out.empty()) read_place(place, region, out);
}

void ViewedSource::read_place(Shape& place, const Region& region, std::span<std::byte> out) const {
  const std::size_t dim = place.size();
  const std::int64_t step_bytes = std::ssize(out) / count(region[dim]);
  const auto from = [&](std::int64_t index) { return out.subspan(local_index(region[dim], index) * step_bytes); };
  if (dim < parts_.begin()->first.size()) {
    for (const Range& range : region[dim]) {
      for (std::int64_t index = range.begin; index < range.end; ++index) {
        place.push_back(index);
        read_place(place, region, from(index).first(step_bytes));
        place.pop_back();
      }
    }
    return;
  }
  std::int64_t filled_rows = 0;
  for (const Part& part : parts_.at(place)) {
    filled_rows += part.view.shape.front();
    for (const Range& range : region[dim]) {
      for (const Segment& all : part.view.rows) {
        const Segment rows = within(all, range);
        if (rows.size <= 0) continue;
        read_rows(part, rows, Region(region.begin() + std::ssize(place), region.end()),
                  from(rows.stored).first(((rows.size - 1) * rows.step + 1) * step_bytes));
      }
    }
  }
  std::ranges::fill(from(filled_rows), std::byte{0});
}

/// `out` reaches from the first of the rows to the last.
void ViewedSource::read_rows(const Part& part, const Segment& rows, Region logical, std::span<std::byte> out) const {
  logical.front() = {{rows.logical, rows.logical + rows.size}};
  const std::int64_t size = bytes_of(dtype_, count(logical));
  Buffer gathered;
  const std::span<std::byte> dense = rows.step == 1 ? out : gathered.take(size);
  if (part.view.is_transposed) {
    Buffer buffer;
    const std::span<std::byte> columns = buffer.take(size);
    part.source->read({logical[1], logical[0]}, columns);
    Runs(logical, logical, logical, {1, rows.size}).copy(dtype_, columns, dense);
  } else {
    part.source->read(logical, dense);
  }
  const std::int64_t row_bytes = size / rows.size;
  for (std::int64_t row = 0; row < rows.size && rows.step > 1; ++row)
    std::memcpy(out.data() + row * rows.step * row_bytes, dense.data() + row * row_bytes, row_bytes);
}

std::vector<std::string> ViewedSource::remarks() const {
  std::vector<std::string> all;
  for (const auto& entry : parts_) {
    for (const Part& part : entry.second) {
      for (std::string& remark : part.source->remarks()) all.push_back(std::move(remark));
    }
  }
  return all;
}

}  // namespace shardwright
