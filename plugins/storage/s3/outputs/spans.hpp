// A set of bytes in a file.
#pragma once

#include <cstdint>
#include <vector>

namespace shardwright::s3 {

struct Span {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  std::int64_t size() const { return end - begin; }
};

class Spans {
 public:
  /// Returns how many of the bytes are new.
  std::int64_t add(Span span);
  /// It must be covered.
  void remove(Span span);
  bool covers(Span span) const;
  /// What is missing between 0 and `end`.
  std::vector<Span> gaps(std::int64_t end) const;
  std::int64_t size_bytes() const { return size_bytes_; }

 private:
  /// In order, and none touches another.
  std::vector<Span> spans_;
  std::int64_t size_bytes_ = 0;
};

}  // namespace shardwright::s3
