#include "commands/check/rounding.hpp"

#include <cmath>
#include <deque>
#include <mutex>
#include <ranges>
#include <shardwright/checked.hpp>
#include <shardwright/values.hpp>

#include "base/buffer.hpp"
#include "model/encoded.hpp"
#include "transfer/streaming.hpp"

namespace shardwright {
namespace {

constexpr std::int64_t stripe_elements = 1 << 18;
/// Up to this size, one fetch serves both passes over a weight.
constexpr std::int64_t max_held_elements = 32 << 20;

std::span<const float> floats_in(const StateDict::Tensor& tensor, const Region& region, Buffer& buffer) {
  const std::span<std::byte> wide = buffer.take(bytes_of(DType::f32, count(region)));
  const std::span<std::byte> stored = wide.last(static_cast<std::size_t>(bytes_of(tensor.dtype, count(region))));
  tensor.source->read(region, stored);
  if (tensor.dtype != DType::f32) convert(tensor.dtype, stored, DType::f32, wide);
  return {reinterpret_cast<const float*>(wide.data()), static_cast<std::size_t>(count(region))};
}

float largest_in(std::span<const float> values) {
  float largest = 0;
  for (const float value : values) largest = std::max(largest, std::fabs(value));
  return largest;
}

/// One weight's matrices, in stripes of whole groups.
class Stripes {
 public:
  explicit Stripes(Pair& pair)
      : pair_(pair),
        rule_(*pair.quantised->packing->rounding),
        rows_(pair.ours.shape.end()[-2]),
        columns_(pair.ours.shape.back()) {
    Shape group{1, 1};
    std::ranges::copy(rule_.group | std::views::reverse | std::views::take(2), group.rbegin());
    if (pair.quantised->is_transposed) std::ranges::reverse(group);
    spans_rows_ = group[0] == 0;
    group_rows_ = std::max<std::int64_t>(group[0], 1);
    group_columns_ = group[1] == 0 ? columns_ : group[1];
    step_ = std::max<std::int64_t>(1, stripe_elements / columns_ / group_rows_) * group_rows_;
  }

  std::int64_t size() const { return count(pair_.ours.shape) / (rows_ * columns_) * ceil_divide(rows_, step_); }

  /// One band for each stripe, of about its size as f32.
  Bands bands() const {
    const std::int64_t elements = ceil_divide(count(pair_.ours.shape), size());
    return {{size(), elements}, DType::f32, bytes_of(DType::f32, elements)};
  }

  void expect(std::int64_t number, ReadPlan& plan) const {
    const bool is_held = needs_largest() && count(pair_.ours.shape) <= max_held_elements;
    for (const Source* source : {pair_.ours.source.get(), pair_.theirs->source.get()})
      source->expect(is_held ? whole(pair_.ours.shape) : region(number), plan);
  }

  void compare(std::int64_t number, std::array<Buffer, 2>& buffers) {
    if (needs_largest()) std::call_once(measured_, [&] { measure(buffers[0]); });
    const Region stripe = region(number);
    const std::span<const float> exact = floats_in(*pair_.theirs, stripe, buffers[0]);
    const std::span<const float> decoded = floats_in(pair_.ours, stripe, buffers[1]);
    const std::int64_t rows = std::ssize(exact) / columns_;
    Difference difference;
    for (std::int64_t top = 0; top < rows; top += group_rows_) {
      for (std::int64_t left = 0; left < columns_; left += group_columns_) {
        difference += beyond(exact, decoded, {top, std::min(rows, top + group_rows_)},
                             {left, std::min(columns_, left + group_columns_)});
      }
    }
    const std::lock_guard lock(mutex_);
    pair_.difference += difference;
  }

 private:
  bool needs_largest() const { return spans_rows_ || rule_.of_tensor > 0; }

  Region region(std::int64_t number) const {
    const Shape& shape = pair_.ours.shape;
    const std::int64_t steps = ceil_divide(rows_, step_);
    Region stripe = whole(shape);
    const std::int64_t top = number % steps * step_;
    stripe.end()[-2] = {{top, std::min(rows_, top + step_)}};
    number /= steps;
    for (std::size_t d = shape.size() - 2; d-- > 0; number /= shape[d])
      stripe[d] = {{number % shape[d], number % shape[d] + 1}};
    return stripe;
  }

  void measure(Buffer& buffer) {
    const StateDict::Tensor& exact = *pair_.theirs;
    scan_region(
        whole(exact.shape), DType::f32, [&](const Region& part, ReadPlan& plan) { exact.source->expect(part, plan); },
        [&](const RegionPart& part) {
          largest_ = std::max(largest_, largest_in(floats_in(exact, part.region, buffer)));
        });
  }

  Difference beyond(std::span<const float> exact, std::span<const float> decoded, Range rows, Range columns) const {
    const auto row_of = [&](std::span<const float> values, std::int64_t row) {
      return values.subspan(row * columns_ + columns.begin, columns.size());
    };
    float largest = spans_rows_ ? largest_ : 0;
    for (std::int64_t row = rows.begin; row < rows.end; ++row)
      largest = std::max(largest, largest_in(row_of(exact, row)));
    // The quantiser saw the weight after a cast, if there was one.
    const float cast = half_step(pair_.rounded_to.value_or(DType::f32));
    const float always =
        rule_.of_tensor * largest_ + rule_.absolute + least_half_step(pair_.rounded_to.value_or(DType::f32));
    Difference difference;
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      const std::span<const float> originals = row_of(exact, row);
      const std::span<const float> values = row_of(decoded, row);
      for (std::size_t i = 0; i < values.size(); ++i) {
        const float size = std::fabs(originals[i]);
        const float bound = std::max(rule_.of_value * size, rule_.of_largest * largest) + always;
        const float distance = std::fabs(values[i] - originals[i]);
        if (!std::isfinite(distance) || distance > bound + cast * (size + bound)) difference += {1, distance};
      }
    }
    return difference;
  }

  Pair& pair_;
  Rounding rule_;
  std::int64_t rows_;
  std::int64_t columns_;
  std::int64_t group_rows_ = 1;
  std::int64_t group_columns_ = 1;
  std::int64_t step_ = 1;
  /// A group has all the rows, so the tensor's largest magnitude stands in for the group's.
  bool spans_rows_ = false;
  std::once_flag measured_;
  float largest_ = 0;
  std::mutex mutex_;
};

}  // namespace

void compare_quantised(std::vector<Pair>& pairs, Work& work) {
  std::deque<Stripes> weights;
  std::vector<Bands> bands;
  for (Pair& pair : pairs) {
    if (pair.is_judged_by_groups()) bands.push_back(weights.emplace_back(pair).bands());
  }
  if (weights.empty()) return;
  std::vector<std::array<Buffer, 2>> scratch(work.threads());
  const auto expect = [&](std::size_t w, const Region& band, ReadPlan& plan) {
    weights[w].expect(band[0][0].begin, plan);
  };
  const auto visit = [&](std::size_t w, const Region& band, std::size_t thread) {
    weights[w].compare(band[0][0].begin, scratch[thread]);
  };
  for_each_band(bands, {"decoding", expect, visit}, work);
}

}  // namespace shardwright
