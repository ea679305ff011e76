#include "folding.hpp"

#include <cmath>
#include <list>
#include <mutex>
#include <numeric>
#include <set>
#include <shardwright/values.hpp>
#include <thread>

#include "low_rank_product.hpp"

namespace shardwright::lora {

using Floats = std::vector<float>;

class RecentFactors {
 public:
  /// What `make` gave for this key, to this thread or another.
  template <class Make>
  std::shared_ptr<const Floats> get(const void* owner, const Shape& part, const Make& make) {
    const std::shared_ptr<Entry> entry = entry_for(owner, part);
    const std::lock_guard lock(entry->making);
    if (entry->values.empty()) entry->values = make();
    return {entry, &entry->values};
  }

 private:
  /// An expert's three matrices take turns, and need two groups of B.
  static constexpr std::size_t entries_per_thread = 6;

  struct Entry {
    Entry(const void* its_owner, Shape its_part) : owner(its_owner), part(std::move(its_part)) {}

    const void* owner;
    Shape part;
    std::mutex making;
    Floats values;
  };

  std::shared_ptr<Entry> entry_for(const void* owner, const Shape& part) {
    const std::lock_guard lock(mutex_);
    threads_.insert(std::this_thread::get_id());
    const auto found =
        std::ranges::find_if(entries_, [&](const auto& entry) { return entry->owner == owner && entry->part == part; });
    if (found != entries_.end()) {
      entries_.splice(entries_.begin(), entries_, found);
    } else {
      entries_.push_front(std::make_shared<Entry>(owner, part));
      if (entries_.size() > entries_per_thread * threads_.size()) entries_.pop_back();
    }
    return entries_.front();
  }

  std::mutex mutex_;
  std::set<std::thread::id> threads_;
  std::list<std::shared_ptr<Entry>> entries_;
};

namespace {

/// As an index: the row or column is no part of the patch.
constexpr std::int64_t outside = -1;
constexpr std::int64_t group_floats = 1 << 20;
/// Up to this size, one fetch serves both passes over a matrix.
constexpr std::int64_t max_held_floats = 16 << 20;

Floats floats_of(const Source& source, const Region& region) {
  Floats values(static_cast<std::size_t>(count(region)));
  if (!values.empty()) source.read(region, std::as_writable_bytes(std::span(values)));
  return values;
}

Floats floats_of(const Parameter& parameter, const Region& region) {
  return floats_of(*cast(parameter, DType::f32)->source, region);
}

Shape indices_in(const Ranges& ranges) {
  Shape indices(static_cast<std::size_t>(count(ranges)));
  auto next = indices.begin();
  for (const Range& range : ranges) {
    std::iota(next, next + range.size(), range.begin);
    next += range.size();
  }
  return indices;
}

/// The region's indices along the dims from `first` on, taken as one dim.
Shape flat_indices(const Region& region, const Shape& shape, std::size_t first) {
  Shape flat{0};
  for (std::size_t d = first; d < shape.size(); ++d) {
    const Shape own = indices_in(region[d]);
    Shape longer;
    longer.reserve(flat.size() * own.size());
    for (const std::int64_t before : flat) {
      for (const std::int64_t index : own) longer.push_back(before * shape[d] + index);
    }
    flat = std::move(longer);
  }
  return flat;
}

/// The least range with all that are not outside.
Range hull_of(const Shape& indices) {
  Range hull{std::numeric_limits<std::int64_t>::max(), 0};
  for (const std::int64_t index : indices) {
    if (index != outside) hull = {std::min(hull.begin, index), std::max(hull.end, index + 1)};
  }
  return hull;
}

std::int64_t logical_index(const std::vector<Segment>& segments, std::int64_t stored) {
  for (const Segment& segment : segments) {
    const std::int64_t offset = stored - segment.stored;
    if (offset >= 0 && offset % segment.step == 0 && offset / segment.step < segment.size)
      return segment.logical + offset / segment.step;
  }
  return outside;
}

std::int64_t stored_index(const std::vector<Segment>& segments, std::int64_t logical) {
  for (const Segment& segment : segments) {
    if (logical >= segment.logical && logical - segment.logical < segment.size)
      return segment.stored + (logical - segment.logical) * segment.step;
  }
  return outside;
}

bool is_turned_over(const View& view) { return view.is_transposed != view.is_turned; }

/// Changes indices along a dim of a stored matrix into those of the trained one.
void map_to_held(const Patch& patch, bool are_columns, Shape& indices) {
  const bool are_stored_rows = are_columns == patch.stored.is_turned;
  const bool are_held_rows = are_stored_rows == (patch.stored.is_transposed == patch.held.is_transposed);
  for (std::int64_t& index : indices) {
    if (are_stored_rows) index = logical_index(patch.stored.rows, index);
    if (are_held_rows) index = stored_index(patch.held.rows, index);
  }
}

/// The part of a patch that lies in a region.
struct Window {
  /// Where each of its rows starts among the region's values, if those are given.
  std::vector<float*> starts;
  /// For each of those rows and each of the region's columns, its index in the trained matrix.
  Shape rows;
  Shape columns;
  /// Whether those rows are that matrix's columns.
  bool is_turned = false;

  Window(const Patch& patch, const Shape& shape, const Region& region, float* values)
      : is_turned(is_turned_over(patch.stored) != is_turned_over(patch.held)) {
    const std::size_t lead = patch.stored.place.size();
    std::int64_t matrix = 0;
    for (std::size_t d = 0; d < lead; ++d) {
      const std::int64_t at = local_index(region[d], patch.stored.place[d]);
      if (at == local_index(region[d], patch.stored.place[d] + 1)) return;
      matrix = matrix * count(region[d]) + at;
    }
    columns = flat_indices(region, shape, lead + 1);
    map_to_held(patch, true, columns);
    rows = indices_in(region[lead]);
    map_to_held(patch, false, rows);
    for (std::int64_t i = 0; values != nullptr && i < std::ssize(rows); ++i) {
      if (rows[i] != outside) starts.push_back(values + (matrix * std::ssize(rows) + i) * std::ssize(columns));
    }
    std::erase(rows, outside);
  }

  bool is_empty() const { return rows.empty() || hull_of(columns).end == 0; }
  bool has_outputs_as_rows(const Update& update) const { return (update.out_dim == 0) != is_turned; }
};

/// [indices, rank], from a factor whose element [index, r] lies at index × `stride` + r × `step` after `first`'s.
Floats gathered(const float* factor, const Shape& indices, std::int64_t first, std::int64_t rank, std::int64_t stride,
                std::int64_t step) {
  Floats result(indices.size() * static_cast<std::size_t>(rank));
  for (std::int64_t i = 0; i < std::ssize(indices); ++i) {
    for (std::int64_t r = 0; r < rank && indices[i] != outside; ++r)
      result[i * rank + r] = factor[(indices[i] - first) * stride + r * step];
  }
  return result;
}

Region region_in_a(const Update& update, std::int64_t member, const Shape& indices) {
  Region region = whole(update.a->shape());
  region[0] = {{member * update.rank(), (member + 1) * update.rank()}};
  if (region.size() == 2) region[1] = {hull_of(indices)};
  return region;
}

/// Of an update that is no stack's.
Region region_in_b(const Update& update, const Shape& indices) {
  Region region = whole(update.b->shape());
  region[0] = {hull_of(indices)};
  return region;
}

std::int64_t members_per_group(const Update& update) {
  return std::max<std::int64_t>(1, group_floats / (update.b->dims[0].size * update.rank()));
}

std::int64_t member_of(const Patch& patch) { return patch.held.place.empty() ? 0 : patch.held.place.front(); }

/// The columns of one member's A, as rows.
Floats inputs_of(const Update& update, std::int64_t member, const Shape& indices) {
  const std::int64_t rank = update.rank();
  const Region region = region_in_a(update, member, indices);
  return gathered(floats_of(*update.a, region).data(), indices, region[1].front().begin, rank, 1, count(region) / rank);
}

/// [member, out, rank] for some members of a stack. Their columns take turns, so this reads all of B.
Floats group_of(const Update& update, Range members) {
  const Shape shape = update.b->shape();
  const std::int64_t rank = update.rank();
  Floats group(static_cast<std::size_t>(members.size() * shape[0] * rank));
  const std::int64_t step = std::max<std::int64_t>(1, Bands::usual_bytes / shape[1]);
  for (std::int64_t first = 0; first < shape[0]; first += step) {
    const Range rows{first, std::min(shape[0], first + step)};
    const Floats band = floats_of(*update.b, {{rows}, {{0, shape[1]}}});
    for (std::int64_t m = 0; m < members.size(); ++m) {
      for (std::int64_t i = 0; i < rows.size() * rank; ++i)
        group[(m * shape[0] + first) * rank + i] = band[i * update.members + members.begin + m];
    }
  }
  return group;
}

/// The rows of one member's B.
Floats outputs_of(const Update& update, std::int64_t member, const Shape& indices, RecentFactors& recent) {
  const std::int64_t rank = update.rank();
  if (update.members == 1) {
    const Region region = region_in_b(update, indices);
    return gathered(floats_of(*update.b, region).data(), indices, region[0].front().begin, rank, rank, 1);
  }
  const std::int64_t each = update.b->dims[0].size * rank;
  const std::int64_t size = members_per_group(update);
  const std::int64_t first = member / size * size;
  const auto group = recent.get(&update, {first}, [&] {
    return group_of(update, {first, std::min(update.members, first + size)});
  });
  return gathered(group->data() + (member - first) * each, indices, 0, rank, rank, 1);
}

/// What all the bands of a matrix need is kept, so only the band with its first row names it.
void expect_factors(const Patch& patch, const Window& window, ReadPlan& plan) {
  const Update& update = *patch.update;
  const std::int64_t member = member_of(patch);
  const bool is_first = hull_of(window.rows).begin == 0;
  const bool by_row = window.has_outputs_as_rows(update);
  if (!by_row || is_first)
    update.a->source->expect(region_in_a(update, member, by_row ? window.columns : window.rows), plan);
  if (update.members > 1) {
    if (is_first && member % members_per_group(update) == 0) update.b->source->expect(whole(update.b->shape()), plan);
  } else if (by_row || is_first) {
    update.b->source->expect(region_in_b(update, by_row ? window.rows : window.columns), plan);
  }
}

Region region_in_values(const Patch& patch, const Window& window) {
  Region region;
  for (const std::int64_t index : patch.held.place) region.push_back({{index, index + 1}});
  region.push_back({hull_of(window.is_turned ? window.columns : window.rows)});
  region.push_back({hull_of(window.is_turned ? window.rows : window.columns)});
  return region;
}

void copy_values(const Patch& patch, const Window& window) {
  const Region region = region_in_values(patch, window);
  const Range rows = region[region.size() - 2].front();
  const Range columns = region.back().front();
  const Floats values = floats_of(*patch.values, region);
  for (std::size_t i = 0; i < window.rows.size(); ++i) {
    for (std::size_t j = 0; j < window.columns.size(); ++j) {
      if (window.columns[j] == outside) continue;
      const std::int64_t row = window.is_turned ? window.columns[j] : window.rows[i];
      const std::int64_t column = window.is_turned ? window.rows[i] : window.columns[j];
      window.starts[i][j] = values[(row - rows.begin) * columns.size() + column - columns.begin];
    }
  }
}

/// A source that changes what another gives.
class Changed : public Source {
 public:
  explicit Changed(SourcePtr inner) : inner_(std::move(inner)) {}

  void read(const Region& region, std::span<std::byte> out) const override {
    if (out.empty()) return;
    inner_->read(region, out);
    change(region, reinterpret_cast<float*>(out.data()));
  }

  void expect(const Region& region, ReadPlan& plan) const override {
    if (count(region) == 0) return;
    inner_->expect(region, plan);
    expect_changes(region, plan);
  }

  std::vector<std::string> remarks() const override { return inner_->remarks(); }

 protected:
  const Source& inner() const { return *inner_; }

 private:
  virtual void change(const Region& region, float* values) const = 0;
  virtual void expect_changes(const Region& region, ReadPlan& plan) const = 0;

  SourcePtr inner_;
};

class Patched final : public Changed {
 public:
  Patched(SourcePtr weight, Shape shape, std::vector<Patch> patches, std::shared_ptr<RecentFactors> recent)
      : Changed(std::move(weight)),
        shape_(std::move(shape)),
        patches_(std::move(patches)),
        recent_(std::move(recent)) {}

 private:
  void change(const Region& region, float* values) const override {
    for (const Patch& patch : patches_) {
      if (const Window window(patch, shape_, region, values); !window.is_empty())
        patch.update ? add_update(patch, window) : copy_values(patch, window);
    }
  }

  void expect_changes(const Region& region, ReadPlan& plan) const override {
    for (const Patch& patch : patches_) {
      const Window window(patch, shape_, region, nullptr);
      if (window.is_empty()) continue;
      patch.update ? expect_factors(patch, window, plan)
                   : patch.values->source->expect(region_in_values(patch, window), plan);
    }
  }

  void add_update(const Patch& patch, const Window& window) const {
    const Update& update = *patch.update;
    const std::int64_t member = member_of(patch);
    const auto factor = [&](bool is_b, const Shape& indices) {
      return is_b ? outputs_of(update, member, indices, *recent_) : inputs_of(update, member, indices);
    };
    const bool by_row = window.has_outputs_as_rows(update);
    const auto rank = static_cast<std::size_t>(update.rank());
    const Floats left = factor(by_row, window.rows);
    const auto right =
        recent_->get(&patch, window.columns, [&] { return in_panels(factor(!by_row, window.columns), rank); });
    add_product(left.data(), right->data(), rank, static_cast<float>(update.scale), window.starts,
                window.columns.size());
  }

  Shape shape_;
  std::vector<Patch> patches_;
  std::shared_ptr<RecentFactors> recent_;
};

/// In a fixed order, whatever the width of the processor's vectors.
VECTORISED double sum_of_squares(const float* values, std::size_t size) {
  std::array<double, panel_width> sums{};
  std::size_t i = 0;
  for (; i + sums.size() <= size; i += sums.size()) {
    for (std::size_t k = 0; k < sums.size(); ++k) sums[k] += static_cast<double>(values[i + k]) * values[i + k];
  }
  for (; i < size; ++i) sums[0] += static_cast<double>(values[i]) * values[i];
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

/// Weights that are all zero have no direction, and stay as they are.
float stretch_for(float magnitude, double squares) {
  return squares == 0 ? 1.0F : magnitude / static_cast<float>(std::sqrt(squares));
}

/// DoRA: the weights of each output are brought to the length that was trained for it.
class Normalised final : public Changed {
 public:
  Normalised(SourcePtr weight, Shape shape, std::vector<Patch> patches)
      : Changed(std::move(weight)),
        shape_(std::move(shape)),
        patches_(std::move(patches)),
        stretches_(patches_.size()) {}

 private:
  void change(const Region& region, float* values) const override {
    for (std::size_t p = 0; p < patches_.size(); ++p) {
      const Window window(patches_[p], shape_, region, values);
      if (window.is_empty()) continue;
      if (window.has_outputs_as_rows(*patches_[p].update)) {
        stretch_rows(patches_[p], window, region);
        continue;
      }
      const Floats& stretches = column_stretches(p);
      const Shape columns = flat_indices(region, shape_, patches_[p].stored.place.size() + 1);
      for (float* row : window.starts) {
        for (std::size_t j = 0; j < columns.size(); ++j) row[j] *= stretches[columns[j]];
      }
    }
  }

  void expect_changes(const Region& region, ReadPlan& plan) const override {
    for (const Patch& patch : patches_) {
      const Window window(patch, shape_, region, nullptr);
      if (window.is_empty()) continue;
      patch.update->magnitude->source->expect(whole(patch.update->magnitude->shape()), plan);
      const Region wide = widened(patch, window.has_outputs_as_rows(*patch.update) ? region : whole(shape_));
      if (wide != region && count(wide) <= max_held_floats) inner().expect(wide, plan);
    }
  }

  static Floats magnitudes_of(const Patch& patch) {
    return floats_of(*patch.update->magnitude, whole(patch.update->magnitude->shape()));
  }

  /// The same rows, with all their columns.
  Region widened(const Patch& patch, const Region& region) const {
    Region wide = whole(shape_);
    for (std::size_t d = 0; d < patch.stored.place.size(); ++d)
      wide[d] = {{patch.stored.place[d], patch.stored.place[d] + 1}};
    wide[patch.stored.place.size()] = region[patch.stored.place.size()];
    return wide;
  }

  void stretch_rows(const Patch& patch, const Window& window, const Region& region) const {
    const Region wide = widened(patch, region);
    const bool is_narrow = std::ssize(window.columns) * count(wide[patch.stored.place.size()]) != count(wide);
    Floats others = is_narrow ? floats_of(inner(), wide) : Floats();
    const Window full = is_narrow ? Window(patch, shape_, wide, others.data()) : window;
    const Floats magnitudes = magnitudes_of(patch);
    for (std::size_t i = 0; i < window.rows.size(); ++i) {
      const float stretch =
          stretch_for(magnitudes[window.rows[i]], sum_of_squares(full.starts[i], full.columns.size()));
      for (float& value : std::span(window.starts[i], window.columns.size())) value *= stretch;
    }
  }

  /// A column's length takes a pass over the whole matrix, which is made once.
  const Floats& column_stretches(std::size_t p) const {
    const std::lock_guard lock(mutex_);
    if (!stretches_[p].empty()) return stretches_[p];
    const Patch& patch = patches_[p];
    const std::size_t lead = patch.stored.place.size();
    Region band = widened(patch, whole(shape_));
    std::vector<double> squares(static_cast<std::size_t>(count(band) / shape_[lead]));
    const std::int64_t step = std::max<std::int64_t>(1, group_floats / std::ssize(squares));
    Shape outputs;
    for (std::int64_t first = 0; first < shape_[lead]; first += step) {
      band[lead] = {{first, std::min(shape_[lead], first + step)}};
      Floats values = floats_of(inner(), band);
      Window window(patch, shape_, band, values.data());
      for (const float* row : window.starts) {
        for (std::size_t j = 0; j < squares.size(); ++j) squares[j] += static_cast<double>(row[j]) * row[j];
      }
      outputs = std::move(window.columns);
    }
    const Floats magnitudes = magnitudes_of(patch);
    for (std::size_t j = 0; j < squares.size(); ++j)
      stretches_[p].push_back(outputs[j] == outside ? 1.0F : stretch_for(magnitudes[outputs[j]], squares[j]));
    return stretches_[p];
  }

  Shape shape_;
  std::vector<Patch> patches_;
  mutable std::mutex mutex_;
  mutable std::vector<Floats> stretches_;
};

class WithRows final : public Changed {
 public:
  WithRows(SourcePtr table, const Shape& numbers, const Parameter& rows)
      : Changed(std::move(table)), rows_(cast(rows, DType::f32)->source) {
    for (std::int64_t i = 0; i < std::ssize(numbers); ++i) positions_[numbers[i]] = i;
  }

 private:
  void change(const Region& region, float* values) const override {
    const auto width = static_cast<std::size_t>(count(region[1]));
    for (const std::int64_t number : indices_in(region[0])) {
      if (const auto found = positions_.find(number); found != positions_.end())
        rows_->read({{{found->second, found->second + 1}}, region[1]},
                    std::as_writable_bytes(std::span(values, width)));
      values += width;
    }
  }

  void expect_changes(const Region& region, ReadPlan& plan) const override {
    for (const Range& numbers : region[0]) {
      for (auto row = positions_.lower_bound(numbers.begin); row != positions_.end() && row->first < numbers.end; ++row)
        rows_->expect({{{row->second, row->second + 1}}, region[1]}, plan);
    }
  }

  SourcePtr rows_;
  std::map<std::int64_t, std::int64_t> positions_;
};

class Shifted final : public Changed {
 public:
  Shifted(SourcePtr bias, const Parameter& shift, double scale)
      : Changed(std::move(bias)), shift_(cast(shift, DType::f32)->source), scale_(static_cast<float>(scale)) {}

 private:
  void change(const Region& region, float* values) const override {
    for (const float shift : floats_of(*shift_, region)) *values++ += shift * scale_;
  }

  void expect_changes(const Region& region, ReadPlan& plan) const override { shift_->expect(region, plan); }

  SourcePtr shift_;
  float scale_;
};

}  // namespace

std::shared_ptr<RecentFactors> make_recent_factors() { return std::make_shared<RecentFactors>(); }

SourcePtr patched(SourcePtr weight, const Shape& shape, std::vector<Patch> patches,
                  std::shared_ptr<RecentFactors> recent) {
  weight = std::make_shared<Patched>(std::move(weight), shape, patches, std::move(recent));
  std::erase_if(patches, [](const Patch& patch) { return !patch.update || !patch.update->magnitude; });
  return patches.empty() ? weight : std::make_shared<Normalised>(weight, shape, std::move(patches));
}

SourcePtr with_rows(SourcePtr table, const Shape& numbers, const Parameter& rows) {
  return std::make_shared<WithRows>(std::move(table), numbers, rows);
}

SourcePtr shifted(SourcePtr bias, const Parameter& shift, double scale) {
  return std::make_shared<Shifted>(std::move(bias), shift, scale);
}

}  // namespace shardwright::lora
