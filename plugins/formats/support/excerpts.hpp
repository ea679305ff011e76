// Small parts of a file, fetched together. A zip has a header before each record, and a round trip for each would take
// longer than fetching the tensors.
#pragma once

#include <shardwright/location.hpp>
#include <shardwright/region.hpp>
#include <string>
#include <vector>

namespace shardwright {

class Excerpts {
 public:
  explicit Excerpts(Location path) : path_(std::move(path)) {}

  const Location& path() const { return path_; }

  /// Asks the storage at once for all of `wanted` that lies within the file.
  void fetch(std::vector<Range> wanted);
  /// As read_bytes(), which it calls for what has not been fetched.
  std::string read(std::int64_t offset, std::int64_t size) const;

 private:
  struct Batch {
    Ranges ranges;
    /// Where each lies in `bytes`.
    std::vector<std::size_t> starts;
    std::string bytes;
  };

  /// Null unless one batch has all of it.
  const char* find(Range range) const;

  Location path_;
  std::vector<Batch> batches_;
};

}  // namespace shardwright
