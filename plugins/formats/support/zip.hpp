// Where the records of an uncompressed zip lie. Zip libraries move the data themselves, which a format must not.
#pragma once

#include <filesystem>
#include <map>
#include <shardwright/region.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace shardwright::zip {

/// The directory of a zip that fills the stretch `bytes` of a file.
class Directory {
 public:
  Directory(std::filesystem::path path, Range bytes);

  /// Names leave out the one top folder.
  bool has(const std::string& name) const { return records_.contains(name); }
  /// Where a record's data lies in the file.
  Range find(const std::string& name) const;

 private:
  struct Record {
    std::int64_t header;
    std::int64_t size;
    bool is_compressed;
  };

  Range find_directory() const;
  std::string read_within(std::int64_t offset, std::int64_t size) const;

  std::filesystem::path path_;
  Range bytes_;
  std::map<std::string, Record> records_;
};

/// Lays out a zip that starts at `start` of a file.
class Layout {
 public:
  explicit Layout(std::int64_t start) : start_(start), end_(start) {}

  void add(const std::string& name, std::string_view contents);
  /// Leaves room for a record, and returns its offset in the file. Its CRC is 0, as torch's is when it is told to
  /// compute none.
  std::int64_t reserve(const std::string& name, std::int64_t size) { return add_header(name, size, 0); }
  /// Adds the directory, and returns where the zip ends.
  std::int64_t finish();

  /// All but the reserved records, by offset in the file.
  const std::vector<std::pair<std::int64_t, std::string>>& literals() const { return literals_; }

 private:
  std::int64_t add_header(const std::string& name, std::int64_t size, std::uint32_t crc);
  void put(std::string_view bytes);

  std::int64_t start_;
  std::int64_t end_;
  std::int64_t records_ = 0;
  std::string directory_;
  std::vector<std::pair<std::int64_t, std::string>> literals_;
};

}  // namespace shardwright::zip
