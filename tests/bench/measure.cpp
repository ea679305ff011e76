// Runs a command, then prints its CPU seconds, its peak memory in KiB and the bytes that it read.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>

int main(int argc, char** argv) {
  if (argc < 2) return 2;
  const pid_t child = fork();
  if (child == 0) {
    execvp(argv[1], argv + 1);
    _exit(127);
  }
  int status = 0;
  rusage usage{};
  wait4(child, &status, 0, &usage);
  // A reaped child's reads are added to its parent's.
  long long read_bytes = 0;
  if (std::FILE* io = std::fopen("/proc/self/io", "r")) {
    if (std::fscanf(io, "rchar: %lld", &read_bytes) != 1) read_bytes = 0;
    std::fclose(io);
  }
  const auto seconds = [](timeval time) {
    return static_cast<double>(time.tv_sec) + 1e-6 * static_cast<double>(time.tv_usec);
  };
  std::fprintf(stderr, "\n%f %ld %lld\n", seconds(usage.ru_utime) + seconds(usage.ru_stime), usage.ru_maxrss,
               read_bytes);
  return WIFEXITED(status) ? WEXITSTATUS(status) : 1;
}
