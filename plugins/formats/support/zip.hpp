// Where the records of an uncompressed zip lie. Zip libraries move the data themselves, which a format must not.
#pragma once

#include <array>
#include <map>
#include <shardwright/files.hpp>
#include <shardwright/format.hpp>
#include <shardwright/location.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "excerpts.hpp"

namespace shardwright::zip {

std::uint32_t crc32_of(std::string_view bytes);

/// A record's data. Its CRC is 0 if the writer computed none, as torch can be told to.
struct Record {
  /// In the file.
  Range bytes;
  std::uint32_t crc = 0;
};

/// The start and the end of a zip. They hold all but the values of one in which torch saved a single tensor.
std::vector<Range> ends_of(Range bytes);

/// The directory of a zip that fills the stretch `bytes` of a file.
class Directory {
 public:
  /// The file must outlive it.
  Directory(const Excerpts& file, Range bytes);
  /// The same, after fetching the directory, the records' headers and the record `wanted`, in a few batches. What is
  /// large is left until `await_turn` has been called.
  static Directory fetch(Excerpts& file, Range bytes, const std::string& wanted, const AwaitTurn& await_turn);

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

  Directory(const Excerpts* file, Range bytes) : file_(file), bytes_(bytes) {}

  void read_entries(Range place);
  Range find_directory() const;
  std::string read_within(std::int64_t offset, std::int64_t size) const;

  const Excerpts* file_;
  Range bytes_;
  std::map<std::string, Entry> entries_;
};

/// The records of the zip in the stretch `bytes` of a file. None if that holds no zip.
std::vector<Record> records_in(const Excerpts& file, Range bytes);
/// The same for a whole file, of which nothing has been fetched.
std::vector<Record> records_of_file(const Location& path, const AwaitTurn& await_turn);

/// What a record's data is aligned to.
std::int64_t alignment_for(std::int64_t size);

/// Lays out a zip that starts at `start` of a file.
class Layout {
 public:
  explicit Layout(std::int64_t start) : start_(start), end_(start) {}

  void add(const std::string& name, std::string_view contents);
  /// Leaves room for a record, and returns its offset in the file, which does not depend on `crc`.
  std::int64_t reserve(const std::string& name, std::int64_t size, std::uint32_t crc);
  /// Adds the directory, and returns where the zip ends.
  std::int64_t finish();

  /// Of a finished zip: the two offsets in the file at which the first record's CRC stands.
  std::array<std::int64_t, 2> first_crc_offsets() const;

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
