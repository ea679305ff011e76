#include "transfer/sink.hpp"

namespace shardwright {
namespace {

constexpr std::int64_t sync_every_bytes = 8 << 20;
constexpr std::size_t small_bytes = 32 << 10;
constexpr std::size_t joined_bytes = 256 << 10;
constexpr std::size_t max_backlog_bytes = 4 << 20;

}  // namespace

Sink::Sink(const Checkpoint& output, const Drafted& drafted)
    : sync_(drafted.sync),
      files_(output, open_drafted),
      unsynced_bytes_(output.files.size()),
      backlogs_(drafted.threads),
      journal_(drafted.journal, drafted.process) {}

void Sink::write(std::size_t thread, std::size_t file, std::int64_t offset, std::span<const std::byte> bytes) {
  if (bytes.size() > small_bytes) return write_now(file, offset, bytes);
  Backlog& backlog = backlogs_[thread];
  if (backlog.reserved_bytes > max_backlog_bytes) clear(backlog);
  Stretch& held = backlog.stretches[file];
  if (held.offset + std::ssize(held.bytes) != offset || held.bytes.size() + bytes.size() > joined_bytes) {
    write_now(file, held.offset, held.bytes);
    held.offset = offset;
    held.bytes.clear();
  }
  backlog.reserved_bytes -= held.bytes.capacity();
  held.bytes.insert(held.bytes.end(), bytes.begin(), bytes.end());
  backlog.reserved_bytes += held.bytes.capacity();
}

void Sink::finish() {
  for (Backlog& backlog : backlogs_) clear(backlog);
  for (std::size_t file = 0; file < unsynced_bytes_.size(); ++file) {
    if (files_.keeps(file)) files_.open(file)->flush();
  }
}

void Sink::clear(Backlog& backlog) {
  for (const auto& [file, held] : backlog.stretches) write_now(file, held.offset, held.bytes);
  backlog = {};
}

void Sink::write_now(std::size_t file, std::int64_t offset, std::span<const std::byte> bytes) {
  if (bytes.empty()) return;
  const auto open = files_.open(file);
  open->write(offset, bytes);
  if (!files_.keeps(file)) open->flush();
  unsynced_bytes_[file] += std::ssize(bytes);
  if (sync_ && unsynced_bytes_[file] >= sync_every_bytes) {
    unsynced_bytes_[file] = 0;
    open->start_sync();
  }
}

}  // namespace shardwright
