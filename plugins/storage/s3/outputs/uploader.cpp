#include "uploader.hpp"

#include <fmt/format.h>

#include <array>
#include <boost/container_hash/hash.hpp>
#include <cstring>
#include <shardwright/checked.hpp>
#include <shardwright/text.hpp>
#include <utility>

#include "../../http/client.hpp"

namespace shardwright::s3 {
namespace {

constexpr std::int64_t usual_memory_bytes = 192 << 20;
constexpr std::int64_t usual_scratch_bytes = 900'000'000;
constexpr std::size_t max_errands = 24;
/// The parts of a very large file are large too, and a few must still go side by side.
constexpr std::int64_t max_running_bytes = 224 << 20;
constexpr std::size_t least_errands = 4;
/// What it takes to keep a write, besides its bytes.
constexpr std::int64_t bytes_per_write = 96;

std::int64_t size_from_environment(const char* name, std::int64_t usual_bytes) {
  const std::string text = http::environment(name);
  if (text.empty()) return usual_bytes;
  Data size(text);
  size.set_origin(name);
  return text == "0" ? 0 : parse_bytes(size);
}

std::vector<Extent> extents_of(const std::vector<std::pair<std::int64_t, std::string>>& writes) {
  std::vector<Extent> extents;
  for (const auto& [offset_bytes, bytes] : writes) extents.push_back({offset_bytes, bytes});
  return extents;
}

void lay_into(std::string& buffer, const std::vector<Extent>& extents) {
  for (const auto& [offset_bytes, bytes] : extents) buffer.replace(offset_bytes, bytes.size(), bytes);
}

}  // namespace

std::int64_t UploadedFile::parts() const { return std::max<std::int64_t>(1, ceil_divide(size_bytes, part_bytes)); }

std::int64_t UploadedFile::size_of_part(std::int64_t number) const {
  return std::min(part_bytes, size_bytes - number * part_bytes);
}

Uploader::Uploader(Bucket bucket, std::string folder, bool is_resumed)
    : bucket_(std::move(bucket)),
      folder_(std::move(folder)),
      is_resumed_(is_resumed),
      memory_limit_bytes_(size_from_environment("SHARDWRIGHT_S3_MEMORY", usual_memory_bytes) / 2),
      scratch_(size_from_environment("SHARDWRIGHT_S3_SCRATCH", usual_scratch_bytes)) {}

Uploader::~Uploader() {
  Lock lock(mutex_);
  queue_.clear();
  failure_ = std::make_exception_ptr(Cancelled());
  lock.unlock();
  for (http::Task& task : tasks_) task.cancel();
  tasks_.clear();
}

std::size_t Uploader::add(UploadedFile file) {
  const Lock lock(mutex_);
  files_.push_back(std::move(file));
  return files_.size() - 1;
}

const UploadedFile& Uploader::file(std::size_t number) const {
  const Lock lock(mutex_);
  return files_.at(number);
}

void Uploader::set_upload(std::size_t file, Upload upload) {
  const Lock lock(mutex_);
  files_[file].upload = std::move(upload);
}

void Uploader::share_scratch(std::int64_t own_bytes) {
  const Lock lock(mutex_);
  std::int64_t all_bytes = 0;
  for (const UploadedFile& file : files_) all_bytes += file.grows ? 0 : file.size_bytes;
  if (own_bytes >= all_bytes) return;
  const double share = static_cast<double>(own_bytes) / static_cast<double>(all_bytes);
  scratch_.limit(static_cast<std::int64_t>(share * static_cast<double>(scratch_.capacity_bytes())));
}

void Uploader::load() {
  Lock lock(mutex_);
  wait(lock);
  const auto weights = static_cast<std::size_t>(std::ranges::count(files_, false, &UploadedFile::grows));
  lock.unlock();
  std::vector<Object> objects;
  bucket_.for_each(weights + 1, [&](std::size_t item) {
    if (item == weights) objects = bucket_.list(folder_);
    if (item < weights) load_parts(item);
  });
  bucket_.for_each(objects.size(), [&](std::size_t item) {
    const std::optional<Fragment> fragment = Fragment::from(objects[item]);
    if (fragment && fragment->file < weights) load_fragment(*fragment);
  });
}

void Uploader::load_parts(std::size_t file) {
  UploadedFile& one = files_[file];
  if (one.is_complete || one.upload.id.empty()) return;
  Parts listed = bucket_.parts_of(one.upload);
  std::erase_if(listed, [&](const auto& entry) {
    return entry.first < 0 || entry.first >= one.parts() || entry.second.size_bytes != one.size_of_part(entry.first);
  });
  const Lock lock(mutex_);
  for (const auto& [number, part] : one.sent) {
    if (!listed.contains(number)) throw bucket_.upload_is_gone(one.upload);
    listed[number].md5 = part.md5;
  }
  one.sent = std::move(listed);
  for (const auto& entry : one.sent) {
    auto open = open_.extract({file, entry.first});
    if (!open) continue;
    Held held = take_held(open.mapped());
    release(held);
  }
}

void Uploader::load_fragment(const Fragment& fragment) {
  Lock lock(mutex_);
  const UploadedFile& file = files_[fragment.file];
  if (file.is_complete || fragment.part >= file.parts() || file.sent.contains(fragment.part)) return;
  if (!known_fragments_.insert(fragment.object.key).second) return;
  lock.unlock();
  const std::vector<Span> spans = fragment.read_spans(bucket_, file.size_of_part(fragment.part));
  lock.lock();
  OpenPart& part = open_[{fragment.file, fragment.part}];
  for (const Span& span : spans) part.covered.add(span);
  part.fragments.emplace(0, fragment);
  part.has_header = true;
}

bool Uploader::holds(std::size_t file, std::int64_t offset_bytes, std::int64_t size_bytes) const {
  const Lock lock(mutex_);
  const UploadedFile& one = files_[file];
  for (std::int64_t at = offset_bytes, end = at + size_bytes; at < end && !one.is_complete;) {
    const std::int64_t number = at / one.part_bytes;
    const std::int64_t start = number * one.part_bytes;
    const Span span{at - start, std::min(end - start, one.part_bytes)};
    const auto open = open_.find({file, number});
    if (!one.sent.contains(number) && (open == open_.end() || !open->second.covered.covers(span))) return false;
    at += span.size();
  }
  return true;
}

std::int64_t Uploader::tensor_bytes() const {
  const Lock lock(mutex_);
  std::int64_t bytes = -header_bytes_;
  for (const UploadedFile& file : files_) {
    if (file.grows) continue;
    if (file.is_complete) bytes += file.size_bytes;
    for (const auto& entry : file.sent) bytes += entry.second.size_bytes;
  }
  for (const auto& [id, part] : open_) bytes += files_[id.first].grows ? 0 : part.covered.size_bytes();
  return bytes;
}

std::string Uploader::headers() const {
  const Lock lock(mutex_);
  return fmt::format("{:016x}", headers_);
}

bool Uploader::keeps_earlier_headers() const {
  const Lock lock(mutex_);
  return keeps_earlier_headers_;
}

void Uploader::note_header(std::size_t file, std::int64_t offset_bytes, std::string_view bytes) {
  const std::uint64_t contents = std::hash<std::string_view>()(bytes);
  const Lock lock(mutex_);
  // A sum, since the files get their headers in any order.
  headers_ += boost::hash_value(std::array<std::uint64_t, 3>{file, static_cast<std::uint64_t>(offset_bytes), contents});
  keeps_earlier_headers_ |= files_[file].is_complete;
}

void Uploader::write(std::size_t file, std::int64_t offset_bytes, std::string_view bytes, Kind kind) {
  const UploadedFile& one = this->file(file);
  const std::int64_t most_bytes = one.grows ? max_parts * one.part_bytes : one.size_bytes;
  if (offset_bytes < 0 || checked_add(offset_bytes, std::ssize(bytes)) > most_bytes) {
    throw Error(
        fmt::format("cannot write {}", one_line(one.name)),
        {.cause = fmt::format("a write at byte {} leaves the {} bytes that were planned", offset_bytes, most_bytes)});
  }
  if (kind == Kind::header && !one.grows) note_header(file, offset_bytes, bytes);
  while (!bytes.empty() && !one.is_complete) {
    const std::int64_t within = offset_bytes % one.part_bytes;
    const std::string_view stretch = bytes.substr(0, one.part_bytes - within);
    write_in_part({file, offset_bytes / one.part_bytes}, within, std::string(stretch), kind);
    offset_bytes += std::ssize(stretch);
    bytes.remove_prefix(stretch.size());
  }
}

void Uploader::write_in_part(const PartId& id, std::int64_t offset_bytes, std::string bytes, Kind kind) {
  const Span span{offset_bytes, offset_bytes + std::ssize(bytes)};
  Lock lock(mutex_);
  UploadedFile& file = files_[id.first];
  if (file.grows) file.size_bytes = std::max(file.size_bytes, id.second * file.part_bytes + span.end);
  if (file.sent.contains(id.second) || open_[id].is_leaving) {
    keeps_earlier_headers_ |= kind == Kind::header;
    if (is_resumed_ && !file.grows) return;
    throw Error(
        fmt::format("cannot write {}", one_line(file.name)),
        {.cause = "its format writes some bytes twice, and they are uploaded already", .works = "a local output"});
  }
  OpenPart& part = open_[id];
  const std::int64_t new_bytes = part.covered.add(span);
  if (kind == Kind::values && new_bytes == 0 && is_resumed_ && !file.grows) return;
  if (kind == Kind::header) {
    part.has_header = true;
    header_bytes_ += file.grows ? 0 : new_bytes;
  }
  part.held.writes.emplace_back(offset_bytes, std::move(bytes));
  part.held.memory_bytes += span.size() + bytes_per_write;
  waiting_bytes_ += span.size() + bytes_per_write;
  in_memory_.erase(part.written_at);
  in_memory_[part.written_at = ++clock_] = id;
  send_if_whole(id);
  make_room(lock);
}

// A quarter of the memory stays for whole parts, or the writers would have to wait for each request.
void Uploader::make_room(Lock& lock) {
  while (true) {
    if (failure_) std::rethrow_exception(failure_);
    const bool must_move = waiting_bytes_ > memory_limit_bytes_ / 4 * 3;
    if (!must_move && waiting_bytes_ + leaving_memory_bytes_ <= memory_limit_bytes_) return;
    if (!must_move || !move_out_oldest()) pause(lock);
  }
}

/// Returns false if the scratch file is full, and will not be for long.
bool Uploader::move_out_oldest() {
  const PartId id = in_memory_.begin()->second;
  OpenPart& part = open_.at(id);
  const bool may_fit = scratch_.used_bytes() + part.held.memory_bytes <= scratch_.capacity_bytes();
  const std::string packed = may_fit ? pack(extents_of(part.held.writes)) : "";
  std::optional<Scratch::Slot> slot = may_fit ? scratch_.store(packed) : std::nullopt;
  if (!slot) {
    if (leaving_scratch_bytes_ > 0) return false;
    push(id);
    return true;
  }
  part.held.slots.push_back(std::move(*slot));
  part.held.scratch_bytes += std::ssize(packed);
  part.held.writes.clear();
  part.held.writes.shrink_to_fit();
  waiting_bytes_ -= std::exchange(part.held.memory_bytes, 0);
  in_memory_.erase(std::exchange(part.written_at, 0));
  if (part.spilled_at == 0) in_scratch_[part.spilled_at = ++clock_] = id;
  // What has lain there longest waits for a header, most likely. It must not crowd out the parts that are growing.
  while (scratch_.used_bytes() - leaving_scratch_bytes_ > scratch_.capacity_bytes() / 8 * 7)
    push(PartId(in_scratch_.begin()->second));
  return true;
}

Uploader::Held Uploader::take_held(OpenPart& part) {
  in_memory_.erase(std::exchange(part.written_at, 0));
  in_scratch_.erase(std::exchange(part.spilled_at, 0));
  waiting_bytes_ -= part.held.memory_bytes;
  leaving_memory_bytes_ += part.held.memory_bytes;
  leaving_scratch_bytes_ += part.held.scratch_bytes;
  return std::exchange(part.held, {});
}

void Uploader::release(Held& held) {
  for (const Scratch::Slot& slot : held.slots) scratch_.release(slot);
  leaving_memory_bytes_ -= held.memory_bytes;
  leaving_scratch_bytes_ -= held.scratch_bytes;
  held = {};
  has_changed_.notify_all();
}

void Uploader::push(const PartId& id) {
  OpenPart& part = open_.at(id);
  ++part.pushes;
  const std::int64_t buffer_bytes = part.held.memory_bytes + 2 * part.held.scratch_bytes;
  queue_.push_back({id, take_held(part), ++clock_, buffer_bytes});
  dispatch();
}

void Uploader::send(const PartId& id) {
  OpenPart& part = open_[id];
  part.is_leaving = true;
  // Fragments and slots are read one at a time.
  const std::int64_t copies = part.fragments.empty() && part.held.slots.empty() ? 1 : 2;
  queue_.push_back({id, take_held(part), 0, copies * files_[id.first].size_of_part(id.second)});
  dispatch();
}

void Uploader::send_if_whole(const PartId& id) {
  const UploadedFile& file = files_[id.first];
  const OpenPart& part = open_.at(id);
  const bool is_whole = part.covered.size_bytes() == (file.grows ? file.part_bytes : file.size_of_part(id.second));
  if (is_whole && part.pushes == 0 && !part.has_header && !file.upload.id.empty()) send(id);
}

void Uploader::dispatch() {
  while (!queue_.empty() && !failure_ && running_ < max_errands) {
    const std::int64_t limit_bytes = running_ < least_errands ? max_running_bytes : memory_limit_bytes_;
    if (running_ > 0 && running_bytes_ + queue_.front().buffer_bytes > limit_bytes) return;
    const auto errand = std::make_shared<Errand>(std::move(queue_.front()));
    queue_.pop_front();
    tasks_.remove_if([](const http::Task& task) { return task.is_done(); });
    // The place comes first, since destroying a task that has begun would wait for this lock.
    http::Task& task = tasks_.emplace_back();
    try {
      task = bucket_.client().http()->pool().start([this, errand] { run(*errand); });
    } catch (...) {
      failure_ = std::current_exception();
      return;
    }
    ++running_;
    running_bytes_ += errand->buffer_bytes;
  }
}

void Uploader::run(Errand& errand) {
  try {
    errand.pushed_at == 0 ? run_send(errand) : run_push(errand);
    const Lock lock(mutex_);
    --running_;
    running_bytes_ -= errand.buffer_bytes;
    dispatch();
  } catch (...) {
    const Lock lock(mutex_);
    if (!failure_) failure_ = std::current_exception();
  }
  has_changed_.notify_all();
}

void Uploader::run_push(Errand& errand) {
  std::deque<std::string> stored;
  std::vector<Extent> extents;
  for (const Scratch::Slot& slot : errand.held.slots)
    std::ranges::copy(unpack(stored.emplace_back(scratch_.read(slot))), std::back_inserter(extents));
  std::ranges::copy(extents_of(errand.held.writes), std::back_inserter(extents));
  Fragment fragment = Fragment::put(bucket_, folder_, errand.id.first, errand.id.second, extents);
  const Lock lock(mutex_);
  release(errand.held);
  known_fragments_.insert(fragment.object.key);
  OpenPart& part = open_.at(errand.id);
  part.fragments.emplace(errand.pushed_at, std::move(fragment));
  --part.pushes;
  send_if_whole(errand.id);
}

void Uploader::run_send(Errand& errand) {
  const auto [file_number, number] = errand.id;
  Lock lock(mutex_);
  UploadedFile& file = files_[file_number];
  // Nothing changes a part that is leaving.
  const OpenPart& part = open_.at(errand.id);
  const std::int64_t size_bytes = file.size_of_part(number);
  const bool is_full = size_bytes == file.part_bytes;
  std::string buffer;
  if (is_full && !spare_buffers_.empty()) {
    buffer = std::move(spare_buffers_.back());
    spare_buffers_.pop_back();
  }
  lock.unlock();

  buffer.resize(size_bytes);
  for (const Span& gap : part.covered.gaps(size_bytes)) std::memset(buffer.data() + gap.begin, 0, gap.size());
  for (const auto& entry : part.fragments) lay_into(buffer, unpack(entry.second.read(bucket_)));
  for (const Scratch::Slot& slot : errand.held.slots) lay_into(buffer, unpack(scratch_.read(slot)));
  lay_into(buffer, extents_of(errand.held.writes));
  lock.lock();
  release(errand.held);
  lock.unlock();

  Part sent = bucket_.send_part(file.upload, number, buffer);
  lock.lock();
  file.sent[number] = std::move(sent);
  open_.erase(errand.id);
  if (is_full) spare_buffers_.push_back(std::move(buffer));
}

void Uploader::pause(Lock& lock) {
  has_changed_.wait_for(lock, std::chrono::milliseconds(100));
  lock.unlock();
  http::check_for_stop();
  lock.lock();
}

void Uploader::wait(Lock& lock) {
  while (!failure_ && running_ > 0) pause(lock);
  if (failure_) std::rethrow_exception(failure_);
}

void Uploader::push_all() {
  Lock lock(mutex_);
  for (const auto& [id, part] : open_) {
    if (!files_[id.first].grows && part.held.memory_bytes + part.held.scratch_bytes > 0) push(id);
  }
  wait(lock);
}

void Uploader::send_all(const std::vector<std::size_t>& files) {
  Lock lock(mutex_);
  wait(lock);
  for (const std::size_t file : files) {
    const UploadedFile& one = files_[file];
    for (std::int64_t number = 0; number < one.parts() && !one.is_complete; ++number) {
      if (!one.sent.contains(number)) send({file, number});
    }
  }
  wait(lock);
  spare_buffers_.clear();
}

}  // namespace shardwright::s3
