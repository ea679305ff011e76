// Where the records of an uncompressed zip lie. Zip libraries move the data themselves, which a format must not.
#pragma once

#include <map>
#include <shardwright/format.hpp>
#include <shardwright/location.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace shardwright::zip {

std::uint32_t crc32_of(std::string_view bytes);

/// A record's data. Its CRC is 0 if the writer computed none, as torch can be told to.
struct Record {
  /// In the file.
  Range bytes;
  std::uint32_t crc = 0;
};

/// The directory of a zip that fills the stretch `bytes` of a file.
class Directory {
 public:
  Directory(Location path, Range bytes);

  /// Names leave out the one top folder.
  bool has(const std::string& name) const { return entries_.contains(name); }
  Record find(const std::string& name) const;
  /// Each record that is stored as it is, and whose header is sound.
  std::vector<Record> records() const;

 private:
  struct Entry {
    std::int64_t header;
    std::int64_t size;
    std::uint32_t crc;
    bool is_compressed;
  };

  Range find_directory() const;
  std::string read_within(std::int64_t offset, std::int64_t size) const;

  Location path_;
  Range bytes_;
  std::map<std::string, Entry> entries_;
};

/// The records of the zip in the stretch `bytes` of a file. None if that holds no zip.
std::vector<Record> records_in(const Location& path, Range bytes);

/// Lays out a zip that starts at `start` of a file.
class Layout {
 public:
  explicit Layout(std::int64_t start) : start_(start), end_(start) {}

  void add(const std::string& name, std::string_view contents);
  /// Leaves room for a record, and returns its offset in the file, which does not depend on `crc`.
  std::int64_t reserve(const std::string& name, std::int64_t size, std::uint32_t crc);
  /// Adds the directory, and returns where the zip ends.
  std::int64_t finish();

  /// All but the reserved records, by offset in the file.
  const std::vector<std::pair<std::int64_t, std::string>>& literals() const { return literals_; }

 private:
  void put(std::string_view bytes);

  std::int64_t start_;
  std::int64_t end_;
  std::int64_t records_ = 0;
  std::string directory_;
  std::vector<std::pair<std::int64_t, std::string>> literals_;
};

}  // namespace shardwright::zip
