// A disk that misbehaves to order. It is preloaded into the command, and set by variables:
//
//   DISK_LOG=FILE             gets a line for each call: its kind, and its bytes
//   DISK_FAULT=KIND:N:WHAT    the Nth call of a kind (`any` counts all that change the disk) returns the errno WHAT,
//                             raises the signal -WHAT, or if WHAT is 0 is lost until its file is closed or synced
//   DISK_HABITS=WORD,...      short, slow, no_fallocate, no_exchange, no_link, no_locks
//   DISK_ROOM=BYTES           it is full after these
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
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

/// The errno to fail with, `is_lost`, or 0 to go ahead.
int fault(std::string_view kind, std::size_t bytes = 0) {
  static std::atomic<long> calls = 0;
  log(kind, bytes);
  if (kind != "read" && has_habit("slow")) usleep(300);
  const std::string_view order = variable("DISK_FAULT");
  const std::string_view wanted = order.substr(0, order.find(':'));
  if (wanted != kind && (wanted != "any" || kind == "read")) return 0;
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

}  // namespace

extern "C" {

ssize_t pread64(int file, void* data, size_t bytes, off64_t offset) {
  if (const int code = fault("read", bytes)) return fail(code);
  const std::size_t part = shortened(bytes);
  return part == 0 ? fail(EINTR) : REAL(pread64)(file, data, part, offset);
}

ssize_t pwrite64(int file, const void* data, size_t bytes, off64_t offset) {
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
}
