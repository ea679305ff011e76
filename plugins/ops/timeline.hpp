// For ops that look a few tokens back, also across the steps of decoding.
#pragma once

#include "shapes.hpp"

namespace shardwright::ops {

/// Each sequence's rows, with those of its history before them.
class Timeline {
 public:
  /// `history` may be null.
  Timeline(const Array& x, const Array* history)
      : tokens(x.shape[1]),
        channels(x.shape[2]),
        past_(history != nullptr ? history->shape[1] : 0),
        rows_(x.floats().data()),
        history_(history != nullptr ? history->floats().data() : nullptr) {}

  /// `token` is negative in the history. Null before that, where everything is 0.
  float* row(std::int64_t batch, std::int64_t token) const {
    if (token >= 0) return rows_ + (batch * tokens + token) * channels;
    return token < -past_ ? nullptr : history_ + (batch * past_ + past_ + token) * channels;
  }

  /// The last rows of each sequence, which are the next step's history.
  void write_history(const Array& history) const {
    float* next = history.floats().data();
    for (std::int64_t batch = 0; batch < history.shape[0]; ++batch) {
      for (std::int64_t back = past_; back > 0; --back) next = std::copy_n(row(batch, tokens - back), channels, next);
    }
  }

  std::int64_t tokens;
  std::int64_t channels;

 private:
  std::int64_t past_;
  float* rows_;
  float* history_;
};

}  // namespace shardwright::ops
