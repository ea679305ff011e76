#include "cli/python.hpp"

#include <fmt/format.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <shardwright/error.hpp>
#include <system_error>

#include "text_script.hpp"

namespace shardwright::cli {
namespace {

constexpr const char* python_advice =
    "SHARDWRIGHT_PYTHON=PATH, naming a Python that has the `tokenizers` package; or --input FILE, with ids";

/// A file in memory. Unlike a pipe it never fills, so neither side waits for the other.
class MemoryFile {
 public:
  explicit MemoryFile(const std::string& contents) : file_(fdopen(memfd_create("text", MFD_CLOEXEC), "w+")) {
    if (!file_ || std::fwrite(contents.data(), 1, contents.size(), file_.get()) != contents.size() ||
        std::fseek(file_.get(), 0, SEEK_SET) != 0)
      throw Error("cannot pass the text to Python", {.cause = std::generic_category().message(errno)});
  }

  int descriptor() const { return fileno(file_.get()); }

  std::string contents() const {
    std::string all;
    std::array<char, 4096> part{};
    for (;;) {
      const ssize_t size = pread(descriptor(), part.data(), part.size(), std::ssize(all));
      if (size <= 0) return all;
      all.append(part.data(), size);
    }
  }

 private:
  struct Close {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };
  std::unique_ptr<std::FILE, Close> file_;
};

/// Returns the status that waitpid gives.
int run_script(std::string python, const MemoryFile& input, const MemoryFile& output) {
  std::string flag = "-c";
  std::string script = text_script;
  const std::array<char*, 4> words{python.data(), flag.data(), script.data(), nullptr};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input.descriptor(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output.descriptor(), STDOUT_FILENO);
  pid_t child = 0;
  const int failure = posix_spawnp(&child, python.c_str(), &actions, nullptr, words.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (failure != 0) {
    throw Error("--prompt needs Python with the `tokenizers` package",
                {.cause = fmt::format("cannot start {}: {}", python, std::generic_category().message(failure)),
                 .works = python_advice});
  }
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return status;
}

}  // namespace

std::string ask_python(const std::string& request) {
  const char* named = std::getenv("SHARDWRIGHT_PYTHON");
  const std::string python = named != nullptr && *named != 0 ? named : "python3";
  const MemoryFile output("");
  const int status = run_script(python, MemoryFile(request), output);
  if (WIFSIGNALED(status) && WTERMSIG(status) == SIGINT) throw Cancelled();
  std::string answer = output.contents();
  if (status != 0 || answer.empty())
    throw Error(fmt::format("{} failed to run the tokenizer", python), {.works = python_advice});
  return answer;
}

}  // namespace shardwright::cli
