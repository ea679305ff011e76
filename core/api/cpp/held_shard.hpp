// A rank's shard in the caller's memory, as a source for that rank's file.
#pragma once

#include <functional>
#include <shardwright/source.hpp>

#include "base/buffer.hpp"
#include "transfer/runs.hpp"

namespace shardwright {

/// Knows one region of its tensor, and leaves the rest of what is read as it was.
class HeldShard final : public Source {
 public:
  /// Gives a stretch of the shard's bytes: where they lie, or as a copy in `spare`.
  using Fetch = std::function<std::span<const std::byte>(Range bytes, Buffer& spare)>;

  HeldShard(DType dtype, Region region, Fetch fetch)
      : dtype_(dtype), region_(std::move(region)), fetch_(std::move(fetch)) {}

  void read(const Region& region, std::span<std::byte> out) const override {
    const Region what = intersect(region, region_);
    if (count(what) == 0) return;
    const Runs runs(what, region_, region);
    Buffer spare;
    const Range bytes{bytes_of(dtype_, runs.from_span().begin), bytes_of(dtype_, runs.from_span().end)};
    runs.copy(dtype_, fetch_(bytes, spare), out);
  }

 private:
  DType dtype_;
  Region region_;
  Fetch fetch_;
};

}  // namespace shardwright
