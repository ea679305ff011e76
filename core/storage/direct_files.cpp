#include "storage/direct_files.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>

#include "base/file.hpp"

namespace shardwright {
namespace {

constexpr std::size_t max_direct_files = 1024;
/// A larger block size is only advice, such as a network file system's stripe.
constexpr std::uint32_t max_alignment_bytes = 64 << 10;

/// 0 if direct I/O is not to be had there, or has no disk to reach.
std::int64_t direct_alignment(int descriptor, DirectFiles::Use use) {
  if (struct statfs system{}; ::fstatfs(descriptor, &system) == 0 && system.f_type == TMPFS_MAGIC) return 0;
  std::uint32_t bytes = 4096;
  struct statx status {};
#ifdef STATX_DIOALIGN
  if (::statx(descriptor, "", AT_EMPTY_PATH, STATX_DIOALIGN, &status) != 0) return 0;
  // Before Linux 6.1, and on most network file systems, there is no answer. A request that is refused then tells.
  if ((status.stx_mask & STATX_DIOALIGN) != 0) {
    if (status.stx_dio_offset_align == 0) return 0;
    bytes = std::max({bytes, status.stx_dio_offset_align, status.stx_dio_mem_align});
  }
#else
  if (::statx(descriptor, "", AT_EMPTY_PATH, 0, &status) != 0) return 0;
#endif
  // A direct write must share no page and no block with bytes that go through the cache.
  if (use == DirectFiles::Use::write) {
    bytes = std::max(bytes, static_cast<std::uint32_t>(::sysconf(_SC_PAGESIZE)));
    if (status.stx_blksize <= max_alignment_bytes) bytes = std::max(bytes, status.stx_blksize);
  }
  return std::has_single_bit(bytes) && bytes <= max_alignment_bytes ? bytes : 0;
}

}  // namespace

DirectFiles::DirectFiles(Use use, std::size_t share) : use_(use) {
  if (rlimit limit{}; ::getrlimit(RLIMIT_NOFILE, &limit) == 0)
    room_ = std::clamp<rlim_t>(limit.rlim_cur / share, 1, max_direct_files);
}

DirectFiles::~DirectFiles() {
  for (const auto& entry : kept_) {
    if (entry.second.descriptor >= 0) ::close(entry.second.descriptor);
  }
}

DirectFiles::Opened DirectFiles::open(const std::filesystem::path& path) {
  if (const auto found = kept_.find(path.native()); found != kept_.end()) return found->second;
  // Files are visited in a cycle, on which closing the least recently used would miss every time.
  if (kept_.size() == room_) close(newest_);
  newest_ = kept_.try_emplace(path.native()).first;
  Opened& file = newest_->second;
  file.descriptor = ::open(path.c_str(), (use_ == Use::read ? O_RDONLY : O_WRONLY) | O_DIRECT | O_CLOEXEC);
  if (file.descriptor >= 0) file.alignment_bytes = direct_alignment(file.descriptor, use_);
  if (file.descriptor >= 0 && file.alignment_bytes == 0) {
    ::close(file.descriptor);
    file.descriptor = -1;
  }
  return file;
}

void DirectFiles::close_all() {
  while (!kept_.empty()) close(kept_.begin());
}

void DirectFiles::close(Kept::iterator file) {
  const auto closed = kept_.extract(file);
  const int descriptor = closed.mapped().descriptor;
  if (descriptor >= 0 && ::close(descriptor) != 0 && use_ == Use::write) fail_with_errno("write", closed.key());
}

bool is_disk_failure(int code) { return code == EIO || code == ENOSPC || code == EDQUOT; }

bool is_refusal(int code) {
  // The kernel cancels what a thread leaves waiting when it ends, with the first or the second of these.
  return code != ECANCELED && code != EFAULT && code != EAGAIN && code != EINTR && code != ENOMEM;
}

}  // namespace shardwright
