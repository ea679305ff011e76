#include "storage/journal.hpp"

#include <algorithm>
#include <shardwright/text.hpp>

#include "storage/hash.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

constexpr std::size_t digits = 16;

/// A line is its own checksum, then the tensor's number and checksums, all in hex, then any remarks in JSON.
void read_line(std::string_view line, std::map<std::size_t, Journal::Entry>& entries) {
  if (line.size() < 2 * digits || line.substr(0, digits) != to_hex(checksum_of(line.substr(digits)))) return;
  const std::size_t end = std::min(line.find('['), line.size());
  Journal::Entry& entry = entries[from_hex(line.substr(digits, digits))] = {};
  for (std::size_t at = 2 * digits; at < end; at += digits)
    entry.checksums.push_back(from_hex(line.substr(at, digits)));
  if (end < line.size()) entry.remarks = parse_json(line.substr(end), "the journal").as_texts();
}

}  // namespace

std::map<std::size_t, Journal::Entry> Journal::read(const fs::path& folder) {
  std::map<std::size_t, Entry> entries;
  for (const fs::path& path : list_folder(folder)) {
    const File file(path, File::Mode::read);
    for (const std::string& line : split(file.read_text(0, file.size()), '\n')) read_line(line, entries);
  }
  return entries;
}

bool Journal::is_empty(const fs::path& folder) {
  return !fs::exists(folder) ||
         std::ranges::all_of(list_folder(folder), [](const fs::path& path) { return fs::file_size(path) == 0; });
}

Journal::Journal(const fs::path& folder, std::size_t process, std::int64_t batch_bytes)
    : file_(folder / std::to_string(process), File::Mode::create), batch_bytes_(batch_bytes), end_(file_.size()) {}

void Journal::add(std::size_t tensor, std::int64_t tensor_bytes, const Entry& entry) {
  std::string line = to_hex(tensor);
  for (const std::uint64_t checksum : entry.checksums) line += to_hex(checksum);
  if (!entry.remarks.empty()) line += Data(entry.remarks).json();
  // The break comes first, so that a line which a kill cut short spoils no other.
  line.insert(0, '\n' + to_hex(checksum_of(line)));
  {
    const std::lock_guard lock(mutex_);
    held_ += line;
    held_bytes_ += tensor_bytes;
    if (held_bytes_ < batch_bytes_) return;
  }
  flush();
}

void Journal::flush() {
  const std::lock_guard lock(mutex_);
  file_.write(end_, bytes_in(held_));
  end_ += std::ssize(held_);
  held_.clear();
  held_bytes_ = 0;
}

}  // namespace shardwright
