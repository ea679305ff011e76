// What attention does to its scores before the softmax: a cap, and biases by distance.
#pragma once

#include <bit>
#include <cmath>

#include "shapes.hpp"

namespace shardwright::ops {

/// ALiBi's slopes form a geometric series. Heads past the largest power of two take every other one of a finer series.
inline double alibi_slope(std::int64_t head, std::int64_t heads) {
  const auto first = static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(heads)));
  const auto step = static_cast<double>(head < first ? 2 * (head + 1) : 2 * (head - first) + 1);
  return std::exp2(-4 * step / static_cast<double>(first));
}

/// T5's buckets: one for each small distance, then ever wider ones. `ahead` is the key's position less the query's.
inline std::int64_t bucket_of(std::int64_t ahead, std::int64_t buckets, std::int64_t max_distance, bool causal) {
  const std::int64_t per_side = causal ? buckets : buckets / 2;
  const std::int64_t first = !causal && ahead > 0 ? per_side : 0;
  const std::int64_t distance = causal ? std::max<std::int64_t>(0, -ahead) : std::abs(ahead);
  const std::int64_t exact = per_side / 2;
  if (distance < exact) return first + distance;
  // In f32, as transformers has it: some distances lie exactly on a bucket's edge.
  const auto span = static_cast<float>(std::log(static_cast<double>(max_distance) / static_cast<double>(exact)));
  const float share = std::log(static_cast<float>(distance) / static_cast<float>(exact)) / span;
  return first +
         std::min(per_side - 1, exact + static_cast<std::int64_t>(share * static_cast<float>(per_side - exact)));
}

class ScoreBias {
 public:
  /// `table` is [buckets, heads], or null.
  ScoreBias(const Data& attributes, const Array* table, std::int64_t heads)
      : cap_(static_cast<float>(attributes.real("softcap", 0))),
        alibi_(attributes.real("alibi", 0)),
        max_distance_(attributes.integer("max_distance", 0)),
        causal_(attributes.flag("causal")),
        table_(table),
        heads_(heads) {}

  /// `row` has the scores of `keys`. A head has a number among all, and a place among those held here.
  void apply(float* row, Range keys, std::int64_t query, std::int64_t head, std::int64_t place) const {
    for (std::int64_t i = 0; cap_ > 0 && i < keys.size(); ++i) row[i] = cap_ * std::tanh(row[i] / cap_);
    if (alibi_ != 0) {
      const auto slope = static_cast<float>(alibi_ * alibi_slope(head, heads_));
      for (std::int64_t i = 0; i < keys.size(); ++i)
        row[i] -= slope * static_cast<float>(std::abs(keys.begin + i - query));
    }
    if (table_ == nullptr) return;
    const std::span<float> biases = table_->floats();
    for (std::int64_t i = 0; i < keys.size(); ++i)
      row[i] += biases[bucket_of(keys.begin + i - query, table_->shape[0], max_distance_, causal_) * table_->shape[1] +
                       place];
  }

 private:
  float cap_;
  double alibi_;
  std::int64_t max_distance_;
  bool causal_;
  const Array* table_;
  std::int64_t heads_;
};

}  // namespace shardwright::ops
