#include "reader.hpp"

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <shardwright/text.hpp>

#include "block_cache.hpp"

namespace shardwright::http {
namespace {

constexpr ReadLimits read_limits{.request_bytes = 4 << 20};
/// Ranges that are joined pass through a buffer, and each thread of the pool may hold one.
constexpr std::int64_t max_joined_bytes = 1 << 20;
/// Between ranges that nobody has planned, such as a zip's headers, lie tensors that may never be wanted.
constexpr std::int64_t max_hole_bytes = 4 << 10;

/// Objects are also stored with encodings that are none, such as `utf-8` and `aws-chunked`, and come as they are.
bool is_compression(const std::string& coding) {
  return std::ranges::any_of(std::array{"zip", "br", "deflate", "compress", "zstd"},
                             [&](const char* name) { return coding.find(name) != std::string::npos; });
}

std::int64_t end_of(const ByteRange& range) { return range.offset_bytes + std::ssize(range.out); }

}  // namespace

/// What the files of one volume share.
struct Memory {
  BlockCache cache;
  std::mutex mutex;
  std::map<std::string, std::string> first_etags;
};

struct Access {
  explicit Access(std::shared_ptr<const Client> through) : client(std::move(through)) {}

  std::shared_ptr<const Client> client;
  PerProcess<Memory> memory;
};

namespace {

/// One version of a file.
class Pinned {
 public:
  Pinned(std::shared_ptr<const Access> access, RemoteFile file)
      : access_(std::move(access)),
        file_(std::move(file)),
        key_(file_.etag + " " + file_.name),
        call_{"cannot read " + file_.name, file_.request, file_.should_repeat} {}

  std::int64_t size_bytes() const { return file_.size_bytes; }
  const Pool& pool() const { return access_->client->pool(); }

  /// What the cache cannot fill.
  ByteRange lacking(const ByteRange& range) const {
    if (range.offset_bytes < 0 || std::ssize(range.out) > file_.size_bytes - range.offset_bytes) {
      throw Error(call_.failure, {.cause = "it is cut off (truncated) or damaged: it has " + with_commas(size_bytes()) +
                                           " bytes, and " + with_commas(std::ssize(range.out)) + " are wanted at " +
                                           with_commas(range.offset_bytes)});
    }
    return cache().fill(key_, range);
  }

  void read_through_cache(const ByteRange& range) const {
    const ByteRange rest = lacking(range);
    if (rest.out.empty()) return;
    const std::int64_t ahead = cache().ahead_bytes(key_, rest.offset_bytes, std::ssize(range.out));
    std::vector<std::byte> block(std::clamp(ahead, std::ssize(rest.out), size_bytes() - rest.offset_bytes));
    fetch({rest.offset_bytes, block});
    std::copy_n(block.begin(), rest.out.size(), rest.out.begin());
    cache().add(key_, rest.offset_bytes, std::move(block), ahead);
  }

  void fetch(const ByteRange& range) const {
    const Reply reply =
        access_->client->download(call_, range, [&](const Reply& head, const ByteRange& rest) { accept(head, rest); });
    if (reply.status == 412 || reply.status == 416 || (reply.status == 404 && file_.may_vanish))
      refuse_changed(reply.summary());
    if (!reply.is_success()) throw file_.refusal(reply);
  }

 private:
  BlockCache& cache() const { return access_->memory.get().cache; }

  [[noreturn]] void refuse_changed(const std::string& sign) const {
    if (file_.may_vanish)
      throw std::filesystem::filesystem_error("cannot read", file_.name,
                                              std::make_error_code(std::errc::no_such_file_or_directory));
    throw Error(file_.name + " changed while it was being read",
                {.cause = sign, .works = "run again once nothing writes to it"});
  }

  std::string pinned_etag(const std::string& seen) const {
    if (!file_.etag.empty()) return bare_etag(file_.etag);
    Memory& memory = access_->memory.get();
    const std::lock_guard lock(memory.mutex);
    return memory.first_etags.try_emplace(key_, seen).first->second;
  }

  void accept(const Reply& reply, const ByteRange& range) const {
    const auto refuse = [&](const std::string& why) {
      throw Error(call_.failure, {.cause = reply.summary() + why,
                                  .works = "a server or proxy that serves ranges of files as they are; or download "
                                           "the files with another tool"});
    };
    if (const std::string coding = lower(reply.header("content-encoding")); is_compression(coding))
      refuse(" in the encoding " + reply.quote(coding) + ", though the plain bytes were asked for");
    const std::string etag = bare_etag(reply.header("etag"));
    if (const std::string pinned = pinned_etag(etag); etag != pinned)
      refuse_changed("its ETag was \"" + reply.quote(pinned) + "\", and is now \"" + reply.quote(etag) + "\"");
    const std::string given = reply.header("content-range");
    if (reply.status != 206 && (reply.status != 200 || std::ssize(range.out) != size_bytes()))
      refuse(" and not 206: it ignores the Range header, so each read would download the whole file");
    const std::string total = reply.status == 206 ? given.substr(given.find('/') + 1) : reply.header("content-length");
    if (is_digits(total) && total != std::to_string(size_bytes()))
      refuse_changed("it had " + std::to_string(size_bytes()) + " bytes, and now has " + reply.quote(total));
    const std::string asked = "bytes " + std::to_string(range.offset_bytes) + "-" + std::to_string(end_of(range) - 1);
    if (reply.status == 206 && !given.starts_with(asked + "/"))
      refuse(" with the Content-Range \"" + reply.quote(given) + "\", though " + asked + " were asked for");
  }

  std::shared_ptr<const Access> access_;
  RemoteFile file_;
  std::string key_;
  Call call_;
};

/// One request, and the ranges that it fills.
struct Stretch {
  std::int64_t begin;
  std::int64_t end;
  std::span<const ByteRange> ranges;
};

/// `ranges` are in order.
std::vector<Stretch> stretches_of(std::span<const ByteRange> ranges) {
  std::vector<Stretch> stretches;
  for (const ByteRange& range : ranges) {
    Stretch* last = stretches.empty() ? nullptr : &stretches.back();
    if (last != nullptr && range.offset_bytes - last->end <= max_hole_bytes &&
        std::max(last->end, end_of(range)) - last->begin <= max_joined_bytes) {
      *last = {last->begin, std::max(last->end, end_of(range)), {last->ranges.data(), last->ranges.size() + 1}};
    } else {
      stretches.push_back({range.offset_bytes, end_of(range), {&range, 1}});
    }
  }
  return stretches;
}

class RangedFile final : public ReadableFile {
 public:
  explicit RangedFile(std::shared_ptr<const Pinned> file) : file_(std::move(file)) {}

  const std::shared_ptr<const Pinned>& pinned() const { return file_; }
  std::int64_t size() const override { return file_->size_bytes(); }

  void read_ranges(std::span<const ByteRange> ranges) const override {
    if (ranges.size() == 1 && std::ssize(ranges[0].out) <= BlockCache::max_block_bytes)
      return file_->read_through_cache(ranges[0]);
    std::vector<ByteRange> parts;
    for (const ByteRange& range : ranges) {
      const ByteRange rest = file_->lacking(range);
      for (std::int64_t at = 0; at < std::ssize(rest.out); at += read_limits.request_bytes) {
        const std::int64_t size_bytes = std::min(read_limits.request_bytes, std::ssize(rest.out) - at);
        parts.push_back({rest.offset_bytes + at, rest.out.subspan(at, size_bytes)});
      }
    }
    std::ranges::sort(parts, {}, &ByteRange::offset_bytes);
    const std::vector<Stretch> stretches = stretches_of(parts);
    file_->pool().for_each(stretches.size(), [&](std::size_t s) { fetch(stretches[s]); });
  }

 private:
  void fetch(const Stretch& stretch) const {
    if (stretch.ranges.size() == 1) return file_->fetch(stretch.ranges[0]);
    std::vector<std::byte> bytes(stretch.end - stretch.begin);
    file_->fetch({stretch.begin, bytes});
    for (const ByteRange& range : stretch.ranges)
      std::copy_n(bytes.begin() + (range.offset_bytes - stretch.begin), range.out.size(), range.out.begin());
  }

  std::shared_ptr<const Pinned> file_;
};

class PooledQueue final : public ReadQueue {
 public:
  /// All are told before any is waited for.
  ~PooledQueue() override {
    for (Task& task : tasks_) task.cancel();
  }

  ReadLimits limits() const override { return read_limits; }
  bool serves(const ReadableFile& file) const override { return dynamic_cast<const RangedFile*>(&file) != nullptr; }

  void start(const ReadableFile& file, const ByteRange& range) override {
    const std::shared_ptr<const Pinned>& pinned = dynamic_cast<const RangedFile&>(file).pinned();
    const ByteRange rest = pinned->lacking(range);
    tasks_.push_back(rest.out.empty() ? Task() : pinned->pool().start([pinned, rest] { pinned->fetch(rest); }));
  }

  void finish_oldest() override {
    tasks_.front().wait();
    tasks_.pop_front();
  }

 private:
  std::deque<Task> tasks_;
};

}  // namespace

Reader::Reader(std::shared_ptr<const Client> client) : access_(std::make_shared<const Access>(std::move(client))) {}

std::unique_ptr<ReadableFile> Reader::open(RemoteFile file) const {
  return std::make_unique<RangedFile>(std::make_shared<const Pinned>(access_, std::move(file)));
}

std::unique_ptr<ReadQueue> Reader::queue() const { return std::make_unique<PooledQueue>(); }

void read_once(std::shared_ptr<const Client> client, RemoteFile file, const ByteRange& range) {
  Pinned(std::make_shared<const Access>(std::move(client)), std::move(file)).fetch(range);
}

std::string bare_etag(std::string_view etag) {
  if (etag.starts_with("W/")) etag.remove_prefix(2);
  if (etag.size() >= 2 && etag.starts_with('"') && etag.ends_with('"')) etag = etag.substr(1, etag.size() - 2);
  return std::string(etag);
}

}  // namespace shardwright::http
