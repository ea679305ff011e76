// Which keys a query of attention sees.
#pragma once

#include <limits>
#include <map>
#include <optional>

#include "shapes.hpp"

namespace shardwright::ops {

/// The score of a key that is not seen.
constexpr float hidden = -std::numeric_limits<float>::infinity();

/// Where the inputs after q, k and v are. An attribute announces each, and they come in this order.
struct AttentionInputs {
  /// `summaries = r`: a second k and v, whose rows r − 1, 2r − 1 and so on are further keys from their token on.
  std::optional<std::size_t> summaries;
  /// `selected`: ids [batch, tokens, n], or [batch, tokens, groups of heads, n], of the keys to see, or of the
  /// summaries if there are any. Each stands for `block` of them in a row, and a negative one for none.
  std::optional<std::size_t> selected;
  /// `segments`: [batch or 1, tokens]. A query sees `only` the keys with its own id, or `also` the later ones with
  /// it, if it is above 0.
  std::optional<std::size_t> segments;
  /// `sinks`: one for each head.
  std::optional<std::size_t> sinks;
  /// `max_distance`: a bias for [buckets, heads].
  std::optional<std::size_t> table;
  std::size_t count = 3;

  explicit AttentionInputs(const Data& attributes) {
    if (attributes.has("summaries") && attributes["summaries"].as_count(0) > 0) {
      summaries = count;
      count += 2;
    }
    if (attributes.flag("selected")) selected = count++;
    if (attributes.has("segments")) {
      require(attributes.text("segments") == "only" || attributes.text("segments") == "also",
              "`segments` is neither only nor also");
      segments = count++;
    }
    if (attributes.flag("sinks")) sinks = count++;
    if (attributes.has("max_distance")) table = count++;
  }
};

struct Query {
  /// Its place in this rank's part.
  std::int64_t batch;
  std::int64_t row;
  /// Its numbers among all the call's tokens, and all heads.
  std::int64_t token;
  std::int64_t head;
};

/// A query sees the keys of its own `chunk` that are less than `window` away, and no later ones if it is `causal`.
/// The further inputs change that.
class Visibility {
 public:
  /// `first` is the position of the call's first token among the keys.
  Visibility(const Kernel& kernel, std::int64_t first)
      : first_(first),
        keys_(kernel.inputs[1].shape[1]),
        causal_(kernel.attributes.flag("causal")),
        window_(kernel.attributes.integer("window", 0)),
        chunk_(kernel.attributes.integer("chunk", 0)),
        stride_(kernel.attributes.integer("summaries", 0)),
        block_(kernel.attributes.integer("block", 1)),
        is_confined_(kernel.attributes.text("segments") == "only") {
    const AttentionInputs at(kernel.attributes);
    if (at.segments) read_segments(kernel.inputs[*at.segments]);
    if (!at.selected) return;
    selected_ = &kernel.inputs[*at.selected];
    const bool is_by_group = selected_->shape.size() == 4;
    groups_ = is_by_group ? selected_->indices(2) : Shape{0};
    group_size_ = kernel.inputs[0].global_shape[2] / kernel.attributes.at("head_dim").as_int() /
                  (is_by_group ? selected_->global_shape[2] : 1);
  }

  /// No key outside this is seen.
  Range reach(std::int64_t batch, std::int64_t token) const {
    const Range near = by_distance(token);
    if (segments_.empty()) return near;
    const Segment& own = segment(batch, token);
    if (!is_confined_) return {near.begin, own.id > 0 ? std::max(near.end, own.keys.end) : near.end};
    const std::int64_t begin = std::max(near.begin, own.keys.begin);
    return {begin, std::max(begin, std::min(near.end, own.keys.end))};
  }

  /// How many summaries are complete at this token.
  std::int64_t summaries(std::int64_t token) const {
    return stride_ > 0 ? std::clamp<std::int64_t>(first_ + token + 1, 0, keys_) / stride_ : 0;
  }

  /// `scores` are those of `keys`, the query's reach. Returns whether any is left.
  bool hide_keys(float* scores, Range keys, const Query& query) const {
    const bool selects = selected_ != nullptr && stride_ == 0;
    if (!selects && segments_.empty()) return keys.size() > 0;
    std::vector<bool> seen = selects ? chosen(keys, query) : std::vector<bool>(keys.size(), true);
    if (!segments_.empty()) {
      const Range near = by_distance(query.token);
      const std::int64_t own = segment(query.batch, query.token).id;
      for (std::int64_t key = keys.begin; key < keys.end; ++key) {
        const bool is_kin = key >= first_ && key < first_ + tokens_ && segment(query.batch, key - first_).id == own;
        if (!is_kin && (is_confined_ || key >= near.end)) seen[key - keys.begin] = false;
      }
    }
    return keep(scores, seen);
  }

  /// The same for the summaries that are complete.
  bool hide_summaries(float* scores, const Query& query) const {
    const Range all{0, summaries(query.token)};
    return selected_ == nullptr ? all.size() > 0 : keep(scores, chosen(all, query));
  }

 private:
  struct Segment {
    std::int64_t id;
    /// From its first key to its last.
    Range keys{};
  };

  Range by_distance(std::int64_t token) const {
    const std::int64_t position = first_ + token;
    Range keys{0, causal_ ? std::clamp<std::int64_t>(position + 1, 0, keys_) : keys_};
    const auto narrow = [&](std::int64_t begin, std::int64_t from, std::int64_t size) {
      if (size < keys.end - from) keys.end = std::max<std::int64_t>(0, from + size);
      keys.begin = std::min(std::max(keys.begin, begin), keys.end);
    };
    if (window_ > 0) narrow(std::max<std::int64_t>(0, position + 1) - window_, position, window_);
    if (chunk_ > 0) narrow(position - position % chunk_, position - position % chunk_, chunk_);
    return keys;
  }

  void read_segments(const Array& ids) {
    tokens_ = ids.shape[1];
    for (std::int64_t i = 0; i < count(ids.shape); ++i)
      segments_.push_back({ids.dtype == DType::i64 ? ids.integers()[i] : std::llround(ids.floats()[i])});
    for (std::int64_t batch = 0; batch < ids.shape[0]; ++batch) {
      const std::span<Segment> row = std::span(segments_).subspan(batch * tokens_, tokens_);
      std::map<std::int64_t, Range> spans;
      for (std::int64_t token = 0; token < tokens_; ++token) {
        const Range key{std::min(first_ + token, keys_), std::min(first_ + token + 1, keys_)};
        spans.try_emplace(row[token].id, key).first->second.end = key.end;
      }
      for (Segment& one : row) one.keys = spans[one.id];
    }
  }

  const Segment& segment(std::int64_t batch, std::int64_t token) const {
    return segments_[(std::ssize(segments_) == tokens_ ? 0 : batch * tokens_) + token];
  }

  std::vector<bool> chosen(Range keys, const Query& query) const {
    const std::int64_t group = std::ranges::find(groups_, query.head / group_size_) - groups_.begin();
    require(group < std::ssize(groups_), "a rank lacks the selection for one of its query heads");
    const std::int64_t size = selected_->shape.back();
    const std::int64_t list = (query.batch * selected_->shape[1] + query.row) * std::ssize(groups_) + group;
    std::vector<bool> seen(keys.size());
    for (const std::int64_t id : selected_->integers().subspan(list * size, size)) {
      if (id < 0 || id > keys.end / block_) continue;
      const std::int64_t end = id * block_ + std::min(block_, keys.end - id * block_);
      for (std::int64_t key = std::max(id * block_, keys.begin); key < end; ++key) seen[key - keys.begin] = true;
    }
    return seen;
  }

  static bool keep(float* scores, const std::vector<bool>& seen) {
    for (std::size_t i = 0; i < seen.size(); ++i) {
      if (!seen[i]) scores[i] = hidden;
    }
    return std::ranges::find(seen, true) != seen.end();
  }

  std::int64_t first_;
  std::int64_t keys_;
  bool causal_;
  std::int64_t window_;
  std::int64_t chunk_;
  std::int64_t stride_;
  std::int64_t block_;
  bool is_confined_;
  /// For each token of the call.
  std::vector<Segment> segments_;
  std::int64_t tokens_ = 0;
  const Array* selected_ = nullptr;
  /// The groups whose selections are held here, and the query heads in each.
  Shape groups_;
  std::int64_t group_size_ = 1;
};

}  // namespace shardwright::ops
