#include "scratch.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <shardwright/error.hpp>
#include <system_error>

#include "../../http/client.hpp"

namespace shardwright::s3 {
namespace {

int unnamed_file_in(const std::string& folder) {
  const int descriptor = ::open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
  if (descriptor >= 0) return descriptor;
  std::string name = folder + "/shardwright-XXXXXX";
  const int named = ::mkostemp(name.data(), O_CLOEXEC);
  if (named >= 0) ::unlink(name.c_str());
  return named;
}

/// `call` is pread or pwrite.
template <class Call, class Byte>
bool transfer_all(Call call, int descriptor, Byte* bytes, Span span) {
  while (span.size() > 0) {
    const ssize_t done = call(descriptor, bytes, span.size(), span.begin);
    if (done < 0 && errno == EINTR) continue;
    if (done <= 0) return false;
    bytes += done;
    span.begin += done;
  }
  return true;
}

}  // namespace

Scratch::~Scratch() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

void Scratch::open() {
  const std::string folder = http::environment("TMPDIR");
  descriptor_ = unnamed_file_in(folder.empty() ? "/tmp" : folder);
  if (descriptor_ < 0) capacity_bytes_ = 0;
  if (struct statvfs disk{}; ::fstatvfs(descriptor_, &disk) == 0 && disk.f_blocks > 0)
    capacity_bytes_ = std::min(capacity_bytes_, static_cast<std::int64_t>(disk.f_bavail * disk.f_frsize / 2));
  // Writing past this limit would end the process.
  if (rlimit limit{}; ::getrlimit(RLIMIT_FSIZE, &limit) == 0)
    capacity_bytes_ = static_cast<std::int64_t>(std::min<rlim_t>(capacity_bytes_, limit.rlim_cur));
}

std::optional<Scratch::Slot> Scratch::store(std::string_view bytes) {
  if (descriptor_ < 0 && capacity_bytes_ > 0) open();
  Slot slot;
  std::int64_t left_bytes = std::ssize(bytes);
  for (const Span& gap : used_.gaps(capacity_bytes_)) {
    if (left_bytes == 0) break;
    slot.push_back({gap.begin, gap.begin + std::min(left_bytes, gap.size())});
    left_bytes -= slot.back().size();
  }
  if (left_bytes > 0) return std::nullopt;
  for (const Span& span : slot) {
    if (!transfer_all(::pwrite, descriptor_, bytes.data(), span)) {
      capacity_bytes_ = span.begin;
      return std::nullopt;
    }
    bytes.remove_prefix(span.size());
  }
  for (const Span& span : slot) used_.add(span);
  return slot;
}

std::string Scratch::read(const Slot& slot) const {
  std::string bytes;
  for (const Span& span : slot) {
    const std::size_t at = bytes.size();
    bytes.resize(at + span.size());
    if (transfer_all(::pread, descriptor_, bytes.data() + at, span)) continue;
    throw Error("cannot read the scratch file of an output in S3",
                {.cause = std::generic_category().message(errno), .works = "TMPDIR set to another folder"});
  }
  return bytes;
}

void Scratch::release(const Slot& slot) {
  for (const Span& span : slot) used_.remove(span);
}

}  // namespace shardwright::s3
