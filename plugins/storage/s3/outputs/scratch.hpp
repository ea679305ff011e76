// A local file with no name, for bytes that must wait and do not fit in memory. A kill leaves nothing of it.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "spans.hpp"

namespace shardwright::s3 {

/// It is made on first use, in TMPDIR. Any thread may call read(); the rest need a lock.
class Scratch {
 public:
  /// Where something was stored.
  using Slot = std::vector<Span>;

  /// It takes less where there is less room.
  explicit Scratch(std::int64_t most_bytes) : capacity_bytes_(most_bytes) {}
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  std::int64_t capacity_bytes() const { return capacity_bytes_; }
  std::int64_t used_bytes() const { return used_.size_bytes(); }

  void limit(std::int64_t most_bytes) { capacity_bytes_ = most_bytes; }

  /// Nothing if there is no room.
  std::optional<Slot> store(std::string_view bytes);
  std::string read(const Slot& slot) const;
  void release(const Slot& slot);

 private:
  void open();

  std::int64_t capacity_bytes_;
  int descriptor_ = -1;
  Spans used_;
};

}  // namespace shardwright::s3
