// Some of the bytes of one part, packed for the scratch file or the bucket: a count, that many spans, then their bytes.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "bucket.hpp"
#include "spans.hpp"

namespace shardwright::s3 {

/// Its offset counts from the start of the part. Of two that overlap, the later one holds.
struct Extent {
  std::int64_t offset_bytes = 0;
  std::string_view bytes{};
};

std::string pack(const std::vector<Extent>& extents);
/// They point into `packed`, which pack() has made.
std::vector<Extent> unpack(std::string_view packed);

/// One in the bucket. Its name has all of this: FILE-PART-EXTENTS-MD5.
struct Fragment {
  std::size_t file = 0;
  std::int64_t part = 0;
  std::int64_t extents = 0;
  std::string md5{};
  Object object{};

  static Fragment put(const Bucket& bucket, const std::string& folder, std::size_t file, std::int64_t part,
                      const std::vector<Extent>& extents);
  static std::optional<Fragment> from(const Object& object);

  /// Reads only its start. Throws if a span lies outside `part_bytes`.
  std::vector<Span> read_spans(const Bucket& bucket, std::int64_t part_bytes) const;
  /// Throws if it is gone or damaged.
  std::string read(const Bucket& bucket) const;
};

}  // namespace shardwright::s3
