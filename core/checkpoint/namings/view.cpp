#include "checkpoint/namings/view.hpp"

#include <cstring>
#include <shardwright/checked.hpp>

#include "base/buffer.hpp"
#include "transfer/patches.hpp"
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

class TurnedSource final : public PatchedSource {
 public:
  TurnedSource(DType dtype, std::shared_ptr<const Source> source) : dtype_(dtype), source_(std::move(source)) {}

  void read(const Region& region, std::span<std::byte> out) const override {
    if (out.empty()) return;
    Region turned = region;
    std::iter_swap(turned.rbegin(), turned.rbegin() + 1);
    Buffer buffer;
    const std::span<std::byte> values = buffer.take(std::ssize(out));
    source_->read(turned, values);
    Shape strides = dense_strides(turned);
    std::iter_swap(strides.rbegin(), strides.rbegin() + 1);
    Runs(region, region, region, strides).copy(dtype_, values, out);
  }

  void expect(const Region& region, ReadPlan& plan) const override {
    Region turned = region;
    std::iter_swap(turned.rbegin(), turned.rbegin() + 1);
    source_->expect(turned, plan);
  }

  std::vector<std::string> remarks() const override { return source_->remarks(); }

  Patches patches(const Shape& shape) const override {
    Shape turned = shape;
    std::iter_swap(turned.rbegin(), turned.rbegin() + 1);
    Patches all = patches_of(source_.get(), turned);
    if (!all) return all;
    for (Patch& patch : *all) std::iter_swap(patch.dims.rbegin(), patch.dims.rbegin() + 1);
    return all;
  }

 private:
  DType dtype_;
  std::shared_ptr<const Source> source_;
};

/// Some rows at one place of a stored tensor.
class RowsSource final : public Source {
 public:
  RowsSource(const View& view, std::shared_ptr<const Source> stored)
      : place_(view.place), rows_(view.rows), stored_(std::move(stored)) {}

  void read(const Region& region, std::span<std::byte> out) const override {
    if (out.empty()) return;
    const std::int64_t row_bytes = std::ssize(out) / count(region.front());
    Buffer buffer;
    for_each_stretch(region, [&](Range rows, std::int64_t step, const Region& stored) {
      const std::span<std::byte> to =
          slice(out, local_index(region.front(), rows.begin) * row_bytes, rows.size() * row_bytes);
      const std::span<std::byte> from = step == 1 ? to : buffer.take(count(stored[place_.size()]) * row_bytes);
      stored_->read(stored, from);
      for (std::int64_t row = 0; row < rows.size() && step > 1; ++row)
        std::memcpy(to.data() + row * row_bytes, from.data() + row * step * row_bytes, row_bytes);
    });
  }

  void expect(const Region& region, ReadPlan& plan) const override {
    for_each_stretch(
        region, [&](Range /*rows*/, std::int64_t /*step*/, const Region& stored) { stored_->expect(stored, plan); });
  }

  std::vector<std::string> remarks() const override { return stored_->remarks(); }

 private:
  /// Calls `use` with rows of the region, how far apart they are stored, and what to read for them.
  template <class Use>
  void for_each_stretch(const Region& region, const Use& use) const {
    Region stored;
    for (const std::int64_t index : place_) stored.push_back({{index, index + 1}});
    stored.insert(stored.end(), region.begin(), region.end());
    for (const Segment& segment : rows_) {
      for (const Range& rows : intersect(region.front(), {{segment.logical, segment.logical + segment.size}})) {
        // One read with gaps costs less than one for each row.
        const std::int64_t first = segment.stored + (rows.begin - segment.logical) * segment.step;
        stored[place_.size()] = {{first, first + (rows.size() - 1) * segment.step + 1}};
        use(rows, segment.step, stored);
      }
    }
  }

  Shape place_;
  std::vector<Segment> rows_;
  std::shared_ptr<const Source> stored_;
};

/// Adds what lies in a segment's rows of a patch, as a patch of the stored tensor.
void add_placed(Patch patch, const Shape& place, const Segment& segment, std::vector<Patch>& all) {
  Patch::Stretch& rows = patch.dims.front();
  rows = clipped(rows, {segment.logical, segment.logical + segment.size});
  if (rows.size <= 0) return;
  rows.begin = segment.stored + (rows.begin - segment.logical) * segment.step;
  rows.step *= segment.step;
  for (auto index = place.rbegin(); index != place.rend(); ++index) patch.dims.insert(patch.dims.begin(), {*index, 1});
  all.push_back(std::move(patch));
}

bool is_all_of(const View& view, const Shape& shape) { return view == whole_view(view.name, shape); }

}  // namespace

std::shared_ptr<const Source> turned(DType dtype, std::shared_ptr<const Source> source) {
  return std::make_shared<TurnedSource>(dtype, std::move(source));
}

std::shared_ptr<const Source> source_through(const View& view, const Shape& stored_shape, DType dtype,
                                             std::shared_ptr<const Source> stored) {
  if (is_all_of(view, stored_shape)) return stored;
  if (view.is_turned) stored = std::make_shared<TurnedSource>(dtype, std::move(stored));
  stored = std::make_shared<RowsSource>(view, std::move(stored));
  return view.is_transposed ? std::make_shared<TurnedSource>(dtype, std::move(stored)) : stored;
}

std::shared_ptr<const Source> source_from(const Composite& composite, DType dtype,
                                          const std::vector<std::shared_ptr<const Source>>& parts) {
  if (is_all_of(composite.parts.front(), composite.shape)) return parts.front();
  const auto all = std::make_shared<ViewedSource>(dtype);
  for (std::size_t i = 0; i < parts.size(); ++i) all->add(composite.parts[i], parts[i]);
  if (composite.parts.front().is_turned) return std::make_shared<TurnedSource>(dtype, all);
  return all;
}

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
    const Shape strides = piece.strides.empty() ? dense_strides(piece.region) : *piece.strides;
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
        part.region[0] = {{rows.logical, rows.logical + rows.size}};
        part.strides[0] *= rows.step;
        if (view.is_transposed) {
          std::ranges::reverse(part.region.edit());
          std::ranges::reverse(part.strides.edit());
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
    for (const Segment& all : part.view.rows) filled_rows += all.size;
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

void ViewedSource::expect(const Region& region, ReadPlan& plan) const {
  Shape place;
  if (count(region) > 0) expect_place(place, region, plan);
}

void ViewedSource::expect_place(Shape& place, const Region& region, ReadPlan& plan) const {
  const bool is_in_stack = place.size() < parts_.begin()->first.size();
  for (const Range& range : region[place.size()]) {
    if (!is_in_stack) expect_rows(place, range, Region(region.begin() + std::ssize(place), region.end()), plan);
    for (std::int64_t index = range.begin; is_in_stack && index < range.end; ++index) {
      place.push_back(index);
      expect_place(place, region, plan);
      place.pop_back();
    }
  }
}

void ViewedSource::expect_rows(const Shape& place, Range stored, Region logical, ReadPlan& plan) const {
  for (const Part& part : parts_.at(place)) {
    for (const Segment& all : part.view.rows) {
      const Segment rows = within(all, stored);
      if (rows.size <= 0) continue;
      logical.front() = {{rows.logical, rows.logical + rows.size}};
      part.source->expect(part.view.is_transposed ? Region{logical[1], logical[0]} : logical, plan);
    }
  }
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

Patches ViewedSource::patches(const Shape& shape) const {
  std::vector<Patch> all;
  for (const auto& [place, parts] : parts_) {
    std::int64_t filled_rows = 0;
    for (const auto& [view, source] : parts) {
      Patches own = patches_of(source.get(), view.logical_shape());
      if (!own) return own;
      for (Patch& patch : *own) {
        if (view.is_transposed) std::ranges::reverse(patch.dims);
        for (const Segment& segment : view.rows) add_placed(patch, place, segment, all);
      }
      for (const Segment& segment : view.rows) filled_rows += segment.size;
    }
    Shape rest(shape.begin() + std::ssize(place), shape.end());
    rest.front() -= filled_rows;
    if (rest.front() > 0) add_placed(whole_patch("", rest), place, {0, filled_rows, rest.front()}, all);
  }
  return all;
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
