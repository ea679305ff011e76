#include "storage/journal.hpp"

#include <algorithm>
#include <shardwright/text.hpp>

#include "storage/hash.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

constexpr std::size_t digits = 16;

std::vector<std::uint64_t> numbers_of(std::string_view text) {
  std::vector<std::uint64_t> numbers;
  for (std::size_t at = 0; at < text.size(); at += digits) numbers.push_back(from_hex(text.substr(at, digits)));
  return numbers;
}

/// A line is its own checksum, then the tensor's number and checksums, then a `+` and any debts, all in hex. Any
/// remarks follow in JSON.
void read_line(std::string_view line, std::map<std::size_t, Journal::Entry>& entries) {
  if (line.size() < 2 * digits || line.substr(0, digits) != to_hex(checksum_of(line.substr(digits)))) return;
  const std::size_t end = std::min(line.find('['), line.size());
  Journal::Entry& entry = entries[from_hex(line.substr(digits, digits))] = {};
  const std::size_t plus = std::min(line.find('+'), end);
  entry.checksums = numbers_of(line.substr(0, plus).substr(2 * digits));
  if (plus < end) entry.debts = numbers_of(line.substr(0, end).substr(plus + 1));
  if (end < line.size()) entry.remarks = parse_json(line.substr(end), "the journal").as_texts();
}

}  // namespace

std::map<std::size_t, Journal::Entry> Journal::read(const DraftWriter& writer) {
  std::map<std::size_t, Entry> entries;
  for (const std::string& line : split(writer.recorded(), '\n')) read_line(line, entries);
  return entries;
}

void Journal::add(std::size_t tensor, std::int64_t tensor_bytes, const Entry& entry) {
  std::string line = to_hex(tensor);
  for (const std::uint64_t checksum : entry.checksums) line += to_hex(checksum);
  if (!entry.debts.empty()) line += '+';
  for (const std::uint64_t debt : entry.debts) line += to_hex(debt);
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
  if (!held_.empty()) writer_.record(held_);
  held_.clear();
  held_bytes_ = 0;
}

bool JournalFolder::is_empty(const fs::path& folder) {
  return !fs::exists(folder) ||
         std::ranges::all_of(list_folder(folder), [](const fs::path& path) { return fs::file_size(path) == 0; });
}

JournalFolder::JournalFolder(const fs::path& folder, std::size_t process) : end_(0) {
  if (!folder.empty()) end_ = file_.emplace(folder / std::to_string(process), File::Mode::create).size();
}

void JournalFolder::record(std::string_view lines) {
  if (file_) file_->write(end_.fetch_add(std::ssize(lines)), bytes_in(lines));
}

std::string JournalFolder::recorded() const {
  std::string lines;
  for (const fs::path& path : file_ ? list_folder(file_->path().parent_path()) : std::vector<fs::path>()) {
    const File file(path, File::Mode::read);
    lines += file.read_text(0, file.size());
  }
  return lines;
}

}  // namespace shardwright
