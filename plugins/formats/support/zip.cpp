#include "zip.hpp"

#include <zlib.h>

#include <algorithm>
#include <shardwright/error.hpp>
#include <shardwright/files.hpp>
#include <utility>

#include "opcodes.hpp"

namespace shardwright::zip {
namespace {

constexpr std::string_view local_magic = "PK\3\4";
constexpr std::string_view central_magic = "PK\1\2";
constexpr std::string_view end_magic = "PK\5\6";
constexpr std::string_view end64_magic = "PK\6\6";
constexpr std::string_view locator_magic = "PK\6\7";
constexpr std::int64_t local_bytes = 30;
constexpr std::size_t central_bytes = 46;
constexpr std::size_t end_bytes = 22;
constexpr std::int64_t end64_bytes = 56;
constexpr std::size_t locator_bytes = 20;
/// In a field of 32 bits, this means that the zip64 extra field has the value.
constexpr std::int64_t see_zip64 = 0xFFFFFFFF;
constexpr std::int64_t max_directory_bytes = 100'000'000;
/// One for each tensor, and torch's own few.
constexpr std::int64_t max_records = max_tensors + 100;

/// Of a directory or a record that several threads may hold at once.
constexpr std::int64_t most_fetched_bytes = 2 << 20;

/// The bytes are no sound zip. Any other error means that they could not be read.
struct Malformed : Error {
  using Error::Error;
};

[[noreturn]] void damaged(const std::string& cause) {
  throw Malformed("it is cut off (truncated) or damaged: its zip " + cause);
}

std::int64_t field(std::string_view bytes, std::size_t at, std::size_t width) {
  if (at + width > bytes.size()) damaged("directory ends too soon");
  std::int64_t number = 0;
  std::copy_n(bytes.data() + at, width, reinterpret_cast<char*>(&number));
  if (number < 0) damaged("directory has a size that overflows");
  return number;
}

std::string_view zip64_values(std::string_view extra) {
  while (extra.size() >= 4) {
    const auto size = static_cast<std::size_t>(field(extra, 2, 2));
    if (field(extra, 0, 2) == 1) return extra.substr(4, size);
    extra.remove_prefix(std::min(extra.size(), 4 + size));
  }
  return {};
}

/// Numbers and their widths in bytes.
std::string fields(std::initializer_list<std::pair<std::int64_t, std::size_t>> numbers) {
  std::string bytes;
  for (const auto& [number, width] : numbers) bytes += opcodes::little_endian(number, width);
  return bytes;
}

std::vector<Record> records_if_zip(const Excerpts& file, Range bytes, const std::function<Directory()>& open) {
  if (bytes.size() < local_bytes || file.read(bytes.begin, std::ssize(local_magic)) != local_magic) return {};
  try {
    return open().records();
  } catch (const Malformed&) {
    return {};
  }
}

}  // namespace

std::uint32_t crc32_of(std::string_view bytes) {
  return static_cast<std::uint32_t>(crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()));
}

std::vector<Range> ends_of(Range bytes) {
  constexpr std::int64_t start_bytes = 1024;
  constexpr std::int64_t rest_bytes = 1536;
  return {{bytes.begin, bytes.begin + std::min(bytes.size(), start_bytes)},
          {bytes.end - std::min(bytes.size(), rest_bytes), bytes.end}};
}

Directory::Directory(const Excerpts& file, Range bytes) : Directory(&file, bytes) { read_entries(find_directory()); }

Directory Directory::fetch(Excerpts& file, Range bytes, const std::string& wanted, const AwaitTurn& await_turn) {
  // A header's name and padding are seldom longer.
  constexpr std::int64_t usual_header_bytes = 512;
  file.fetch(ends_of(bytes));
  Directory directory(&file, bytes);
  const Range place = directory.find_directory();
  if (place.size() > most_fetched_bytes && await_turn) await_turn();
  directory.read_entries(place);
  std::vector<Range> headers;
  headers.reserve(directory.entries_.size());
  for (const auto& [name, entry] : directory.entries_) {
    const bool is_wanted = name == wanted && entry.size <= most_fetched_bytes;
    const std::int64_t size = is_wanted ? usual_header_bytes + entry.size : local_bytes;
    if (entry.header < bytes.size())
      headers.push_back({bytes.begin + entry.header, std::min(bytes.end, bytes.begin + entry.header + size)});
  }
  file.fetch(std::move(headers));
  return directory;
}

void Directory::read_entries(Range place) {
  const std::string directory = read_within(place.begin, place.size());
  for (std::string_view rest = directory; !rest.empty();) {
    if (!rest.starts_with(central_magic)) damaged("directory has a bad entry");
    const auto name_size = static_cast<std::size_t>(field(rest, 28, 2));
    const auto extra_size = static_cast<std::size_t>(field(rest, 30, 2));
    const std::size_t size = central_bytes + name_size + extra_size + static_cast<std::size_t>(field(rest, 32, 2));
    if (size > rest.size()) damaged("directory ends too soon");
    const std::string_view wide = zip64_values(rest.substr(central_bytes + name_size, extra_size));
    std::size_t used = 0;
    const auto widened = [&](std::size_t at) {
      return field(rest, at, 4) == see_zip64 ? field(wide, 8 * used++, 8) : field(rest, at, 4);
    };
    const std::int64_t data_size = widened(24);
    widened(20);
    const std::string_view name = rest.substr(central_bytes, name_size);
    entries_[std::string(name.substr(name.find('/') + 1))] = {
        widened(42), data_size, static_cast<std::uint32_t>(field(rest, 16, 4)), field(rest, 10, 2) != 0};
    rest.remove_prefix(size);
  }
}

Range Directory::find_directory() const {
  // torch writes no comment after the end record, but a tool that packed the file again may have.
  for (const std::int64_t reach : {128, 66'000}) {
    const std::int64_t size = std::min(reach, bytes_.size());
    const std::string tail = read_within(bytes_.size() - size, size);
    const std::size_t end =
        tail.size() < end_bytes ? std::string::npos : tail.rfind(end_magic, tail.size() - end_bytes);
    if (end == std::string::npos || (end < locator_bytes && size < bytes_.size())) continue;
    std::int64_t length = field(tail, end + 12, 4);
    std::int64_t offset = field(tail, end + 16, 4);
    if (end >= locator_bytes && tail.compare(end - locator_bytes, 4, locator_magic) == 0) {
      const std::string wide = read_within(field(tail, end - locator_bytes + 8, 8), end64_bytes);
      if (!wide.starts_with(end64_magic)) damaged("has a bad zip64 record");
      if (field(wide, 32, 8) > max_records) throw Error("it has more than " + std::to_string(max_tensors) + " tensors");
      length = field(wide, 40, 8);
      offset = field(wide, 48, 8);
    }
    if (length > max_directory_bytes || offset > bytes_.size()) damaged("directory is too large or out of place");
    return {offset, offset + length};
  }
  damaged("directory is missing");
}

std::string Directory::read_within(std::int64_t offset, std::int64_t size) const {
  if (size > bytes_.size() - offset) damaged("points past its end");
  return file_->read(bytes_.begin + offset, size);
}

Record Directory::find(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) damaged("has no record " + name);
  const Entry& entry = found->second;
  if (entry.is_compressed) throw Malformed("its record " + name + " is compressed, which torch.save never does");
  // The local header has an extra field of its own length, which is what aligns the data.
  const std::string header = read_within(entry.header, local_bytes);
  if (!header.starts_with(local_magic)) damaged("has a bad header for " + name);
  const std::int64_t begin = entry.header + local_bytes + field(header, 26, 2) + field(header, 28, 2);
  if (entry.size > bytes_.size() - begin) damaged("record " + name + " goes past its end");
  return {{bytes_.begin + begin, bytes_.begin + begin + entry.size}, entry.crc};
}

std::vector<Record> Directory::records() const {
  std::vector<Record> sound;
  for (const auto& entry : entries_) {
    try {
      sound.push_back(find(entry.first));
    } catch (const Malformed&) {
      continue;  // Whatever needs this record meets the same error.
    }
  }
  return sound;
}

std::vector<Record> records_in(const Excerpts& file, Range bytes) {
  return records_if_zip(file, bytes, [&] { return Directory(file, bytes); });
}

std::vector<Record> records_of_file(const Location& path, const AwaitTurn& await_turn) {
  Excerpts file(path);
  const Range all{0, file_size(path)};
  return records_if_zip(file, all, [&] { return Directory::fetch(file, all, {}, await_turn); });
}

/// Large records start on a page, where the kernel takes writes faster.
std::int64_t alignment_for(std::int64_t size) { return size < (256 << 10) ? 64 : 4096; }

void Layout::put(std::string_view bytes) {
  if (literals_.empty() || literals_.back().first + std::ssize(literals_.back().second) != end_)
    literals_.emplace_back(end_, "");
  literals_.back().second += bytes;
  end_ += std::ssize(bytes);
}

/// Every record is zip64, so that large files take no path of their own.
std::int64_t Layout::reserve(const std::string& name, std::int64_t size, std::uint32_t crc) {
  const std::string full_name = "archive/" + name;
  // The version needed, flags, method, time, and the date 1980-01-01.
  const std::string common = fields({{45, 2}, {0, 2}, {0, 2}, {0, 2}, {33, 2}, {crc, 4}}) +
                             fields({{see_zip64, 4}, {see_zip64, 4}, {std::ssize(full_name), 2}});
  directory_ += std::string(central_magic) + fields({{45, 2}}) + common +
                fields({{28, 2}, {0, 2}, {0, 2}, {0, 2}, {0, 4}, {see_zip64, 4}}) + full_name +
                fields({{1, 2}, {24, 2}, {size, 8}, {size, 8}, {end_ - start_, 8}});
  ++records_;

  const std::int64_t edge = alignment_for(size);
  const std::string wide = fields({{1, 2}, {16, 2}, {size, 8}, {size, 8}});
  const std::int64_t unpadded = end_ + local_bytes + std::ssize(full_name) + std::ssize(wide) + 4;
  const std::int64_t padding = (edge - unpadded % edge) % edge;
  put(std::string(local_magic) + common + fields({{std::ssize(wide) + 4 + padding, 2}}) + full_name + wide + "FB" +
      fields({{padding, 2}}) + std::string(static_cast<std::size_t>(padding), 'Z'));
  return std::exchange(end_, end_ + size);
}

void Layout::add(const std::string& name, std::string_view contents) {
  end_ = reserve(name, std::ssize(contents), crc32_of(contents));
  put(contents);
}

std::int64_t Layout::finish() {
  const std::int64_t offset = end_ - start_;
  const std::int64_t size = std::ssize(directory_);
  put(directory_);
  put(std::string(end64_magic) +
      fields({{end64_bytes - 12, 8}, {45, 2}, {45, 2}, {0, 8}, {records_, 8}, {records_, 8}, {size, 8}, {offset, 8}}));
  put(std::string(locator_magic) + fields({{0, 4}, {offset + size, 8}, {1, 4}}));
  put(std::string(end_magic) + fields({{0, 4}, {0xFFFF, 2}, {0xFFFF, 2}, {see_zip64, 4}, {see_zip64, 4}, {0, 2}}));
  return end_;
}

std::array<std::int64_t, 2> Layout::first_crc_offsets() const {
  const std::int64_t directory = end_ - std::int64_t{end_bytes + locator_bytes} - end64_bytes - std::ssize(directory_);
  return {start_ + 14, directory + 16};
}

}  // namespace shardwright::zip
