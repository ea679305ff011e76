// A disk that misbehaves to order. It is preloaded into the command, and set by variables:
//
//   DISK_LOG=FILE             gets a line for each call: its kind, and its bytes
//   DISK_FAULT=KIND:N:WHAT    the Nth call of a kind (`any` counts all that change the disk) returns the errno WHAT,
//                             raises the signal -WHAT, or if WHAT is 0 is lost until its file is closed or synced
//   DISK_HABITS=WORD,...      short, slow, no_fallocate, no_exchange, no_link, no_locks
//                             and for direct I/O: cold, no_ring, few_rings, no_enter, no_open, no_alignment, no_request
//   DISK_ROOM=BYTES           it is full after these
//   DISK_MEMORY=BYTES         the machine has no more, so that a small job counts as large
//
// Requests on io_uring are of the kinds `direct_read` and `direct_write`. A lost direct read brings no bytes.
// Handing either to the kernel is a `submit`.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>
#if __has_include(<liburing.h>)
#include <liburing.h>
#endif

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <string_view>

namespace {

#define REAL(name) reinterpret_cast<decltype(&::name)>(dlsym(RTLD_NEXT, #name))

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

bool has_habit(std::string_view habit) { return variable("DISK_HABITS").find(habit) != std::string_view::npos; }

int fail(int code) {
  errno = code;
  return -1;
}

void log(std::string_view kind, std::size_t bytes) {
  if (variable("DISK_LOG").empty()) return;
  static const int file = open(std::getenv("DISK_LOG"), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  std::array<char, 64> line{};
  const int size = std::snprintf(line.data(), line.size(), "%.*s %zu\n", int(kind.size()), kind.data(), bytes);
  if (write(file, line.data(), size) != size) std::abort();
}

constexpr int is_lost = -1;

bool changes_disk(std::string_view kind) { return !kind.ends_with("read") && kind != "submit"; }

/// The errno to fail with, `is_lost`, or 0 to go ahead.
int fault(std::string_view kind, std::size_t bytes = 0) {
  static std::atomic<long> calls = 0;
  log(kind, bytes);
  if (changes_disk(kind) && has_habit("slow")) usleep(300);
  const std::string_view order = variable("DISK_FAULT");
  const std::string_view wanted = order.substr(0, order.find(':'));
  if (wanted != kind && (wanted != "any" || !changes_disk(kind))) return 0;
  char* rest = nullptr;
  if (++calls != std::strtol(order.data() + wanted.size() + 1, &rest, 10)) return 0;
  const auto what = static_cast<int>(std::strtol(rest + 1, nullptr, 10));
  if (what >= 0) return what == 0 ? is_lost : what;
  std::raise(-what);
  return 0;
}

bool is_full_after(std::size_t bytes) {
  static std::atomic<std::size_t> used = 0;
  return !variable("DISK_ROOM").empty() && (used += bytes) > std::strtoull(std::getenv("DISK_ROOM"), nullptr, 10);
}

/// Every third call is interrupted, and the others move part of what was asked. Returns 0 for an interruption.
std::size_t shortened(std::size_t bytes) {
  static std::atomic<std::size_t> calls = 0;
  if (!has_habit("short")) return bytes;
  return ++calls % 3 == 0 ? 0 : 1 + bytes * 2 / 5;
}

ino_t inode_of(int file) {
  struct stat status {};
  return fstat(file, &status) == 0 ? status.st_ino : 0;
}

std::atomic<ino_t> with_lost_write = 0;

/// As NFS does, it tells of a lost write once.
bool reports_loss(int file) {
  ino_t inode = with_lost_write == 0 ? 0 : inode_of(file);
  return inode != 0 && with_lost_write.compare_exchange_strong(inode, 0);
}

#ifdef LIB_URING_H

std::atomic<io_uring*> writing_ring = nullptr;
std::atomic<ino_t> written_directly = 0;

/// A real disk shows this fault only now and then, as lost bytes.
void require_no_direct_write(int file) {
  const io_uring* ring = writing_ring;
  if (ring != nullptr && written_directly == inode_of(file) && *ring->sq.khead != *ring->cq.khead) std::abort();
}

/// What a request is to end with. Nothing if the real disk may have it.
std::optional<int> outcome_of(const io_uring_sqe& request) {
  const bool is_write = request.opcode == IORING_OP_WRITEV;
  const auto* parts = reinterpret_cast<const iovec*>(request.addr);  // NOLINT(performance-no-int-to-ptr)
  std::size_t bytes = 0;
  for (unsigned p = 0; p < request.len; ++p) bytes += parts[p].iov_len;
  if (has_habit("no_request")) return -EINVAL;
  const int code = fault(is_write ? "direct_write" : "direct_read", bytes);
  if (code == is_lost && is_write) with_lost_write = inode_of(request.fd);
  if (code == is_lost) return is_write ? static_cast<int>(bytes) : 0;
  if (code != 0) return -code;
  if (is_write && has_habit("no_fallocate") && is_full_after(bytes)) return -ENOSPC;
  const std::size_t part = shortened(bytes);
  if (part == bytes) return std::nullopt;
  if (part == 0) return -EAGAIN;
  // One block is moved, and not even all of that is admitted.
  const auto offset = static_cast<off64_t>(request.off);
  const ssize_t moved = is_write ? REAL(pwrite64)(request.fd, parts->iov_base, 4096, offset)
                                 : REAL(pread64)(request.fd, parts->iov_base, 4096, offset);
  return static_cast<int>(moved * 3 / 4);
}

#else

void require_no_direct_write(int /*file*/) {}

#endif

}  // namespace

extern "C" {

ssize_t pread64(int file, void* data, size_t bytes, off64_t offset) {
  if (const int code = fault("read", bytes)) return fail(code);
  const std::size_t part = shortened(bytes);
  return part == 0 ? fail(EINTR) : REAL(pread64)(file, data, part, offset);
}

ssize_t pwrite64(int file, const void* data, size_t bytes, off64_t offset) {
  require_no_direct_write(file);
  const int code = fault("write", bytes);
  if (code == is_lost) {
    with_lost_write = inode_of(file);
    return static_cast<ssize_t>(bytes);
  }
  if (code != 0) return fail(code);
  if (has_habit("no_fallocate") && is_full_after(bytes)) return fail(ENOSPC);
  const std::size_t part = shortened(bytes);
  return part == 0 ? fail(EINTR) : REAL(pwrite64)(file, data, part, offset);
}

int fallocate64(int file, int mode, off64_t offset, off64_t bytes) {
  if (has_habit("no_fallocate")) return fail(EOPNOTSUPP);
  if (const int code = fault("allocate")) return fail(code);
  return is_full_after(bytes) ? fail(ENOSPC) : REAL(fallocate64)(file, mode, offset, bytes);
}

int ftruncate64(int file, off64_t bytes) noexcept {
  const int code = fault("allocate");
  return code != 0 ? fail(code) : REAL(ftruncate64)(file, bytes);
}

int fsync(int file) {
  const int code = fault("sync");
  return code != 0 || reports_loss(file) ? fail(code != 0 ? code : EIO) : REAL(fsync)(file);
}

int close(int file) {
  const bool has_lost = reports_loss(file);
  const int result = REAL(close)(file);
  return has_lost ? fail(EIO) : result;
}

int rename(const char* from, const char* to) noexcept {
  const int code = fault("rename");
  return code != 0 ? fail(code) : REAL(rename)(from, to);
}

int renameat2(int from_folder, const char* from, int to_folder, const char* to, unsigned flags) noexcept {
  if (has_habit("no_exchange")) return fail(EINVAL);
  const int code = fault("rename");
  return code != 0 ? fail(code) : REAL(renameat2)(from_folder, from, to_folder, to, flags);
}

int link(const char* from, const char* to) noexcept {
  const int code = has_habit("no_link") ? EPERM : fault("rename");
  return code != 0 ? fail(code) : REAL(link)(from, to);
}

int mkdir(const char* path, mode_t mode) noexcept {
  const int code = access(path, F_OK) == 0 ? 0 : fault("mkdir");
  return code != 0 ? fail(code) : REAL(mkdir)(path, mode);
}

int remove(const char* path) noexcept {
  const int code = access(path, F_OK) != 0 ? 0 : fault("remove");
  return code != 0 ? fail(code) : REAL(remove)(path);
}

int flock(int file, int operation) noexcept {
  using Lock = int (*)(int, int);
  return has_habit("no_locks") ? fail(ENOSYS) : reinterpret_cast<Lock>(dlsym(RTLD_NEXT, "flock"))(file, operation);
}

// A sanitizer calls the next two before dlsym works.
long sysconf(int name) noexcept {
  if (name != _SC_PHYS_PAGES || variable("DISK_MEMORY").empty()) return __sysconf(name);
  return std::strtol(std::getenv("DISK_MEMORY"), nullptr, 10) / __sysconf(_SC_PAGESIZE);
}

int open64(const char* path, int flags, ...) {
  std::va_list rest;
  va_start(rest, flags);
  const mode_t mode = (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  return (flags & O_DIRECT) != 0 && has_habit("no_open") ? fail(EINVAL) : openat64(AT_FDCWD, path, flags, mode);
}

int mincore(void* start, size_t bytes, unsigned char* pages) noexcept {
  if (!has_habit("cold")) return static_cast<int>(syscall(SYS_mincore, start, bytes, pages));
  std::memset(pages, 0, (bytes - 1) / getpagesize() + 1);
  return 0;
}

#ifdef STATX_DIOALIGN
int statx(int folder, const char* path, int flags, unsigned wanted, struct statx* status) noexcept {
  const auto result = static_cast<int>(syscall(SYS_statx, folder, path, flags, wanted, status));
  if (result == 0 && has_habit("no_alignment")) {
    status->stx_mask |= STATX_DIOALIGN;
    status->stx_dio_offset_align = 0;
  }
  return result;
}
#endif

#ifdef LIB_URING_H

int io_uring_queue_init(unsigned entries, io_uring* ring, unsigned flags) {
  static std::atomic<int> rings = 0;
  if (has_habit("no_ring")) return -EPERM;
  return has_habit("few_rings") && ++rings > 2 ? -ENOMEM : REAL(io_uring_queue_init)(entries, ring, flags);
}

void io_uring_queue_exit(io_uring* ring) {
  if (writing_ring == ring) writing_ring = nullptr;
  REAL(io_uring_queue_exit)(ring);
}

int io_uring_submit(io_uring* ring) {
  if (has_habit("no_enter")) return -EPERM;
  io_uring_sqe& request = ring->sq.sqes[ring->sq.sqe_head & *ring->sq.kring_mask];
  if (request.opcode == IORING_OP_NOP) return REAL(io_uring_submit)(ring);
  if (const int code = fault("submit")) return -code;
  if (request.opcode == IORING_OP_WRITEV) {
    writing_ring = ring;
    written_directly = inode_of(request.fd);
  }
  const std::optional<int> outcome = outcome_of(request);
  if (!outcome) return REAL(io_uring_submit)(ring);
  // A request that does nothing completes at once, and its completion is then rewritten.
  const auto tag = request.user_data;
  io_uring_prep_nop(&request);
  request.user_data = tag;
  const int submitted = REAL(io_uring_submit)(ring);
  for (unsigned at = *ring->cq.khead; at != io_uring_smp_load_acquire(ring->cq.ktail); ++at) {
    if (io_uring_cqe& done = ring->cq.cqes[at & *ring->cq.kring_mask]; done.user_data == tag) done.res = *outcome;
  }
  return submitted;
}

#endif
}
