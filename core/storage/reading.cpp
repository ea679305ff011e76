#include "storage/reading.hpp"

#include <fmt/format.h>
#include <utf8.h>

#include <climits>
#include <condition_variable>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>
#include <shardwright/work.hpp>

#include "base/parse.hpp"
#include "storage/originals.hpp"

namespace shardwright {
namespace {

/// Hands out items in order, and lets each finish only after the one before it.
class Turns {
 public:
  explicit Turns(std::size_t items) : items_(items) {}

  void work_through(const std::function<void(std::size_t, const AwaitTurn&)>& work) {
    while (const std::optional<std::size_t> item = take()) {
      std::exception_ptr failure;
      try {
        work(*item, [&] {
          if (!await(*item)) throw Overtaken();
        });
      } catch (...) {
        failure = std::current_exception();
      }
      if (!await(*item)) return;
      const std::lock_guard lock(mutex_);
      failure_ = failure;
      ++done_;
      changed_.notify_all();
    }
  }

  void rethrow() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  /// By an earlier item's failure. It is no Error, since the work may catch those.
  struct Overtaken {};

  std::optional<std::size_t> take() {
    const std::lock_guard lock(mutex_);
    return failure_ || taken_ == items_ ? std::nullopt : std::optional(taken_++);
  }

  bool await(std::size_t item) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return failure_ || done_ == item; });
    return !failure_;
  }

  std::size_t items_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::size_t taken_ = 0;
  std::size_t done_ = 0;
  std::exception_ptr failure_;
};

}  // namespace

void side_by_side(const Location& place, std::size_t items,
                  const std::function<void(std::size_t, const AwaitTurn&)>& work) {
  // More than this only wait for each other's turns.
  constexpr std::size_t most_computing = 16;
  const std::size_t computing = current_work() == nullptr ? 1 : std::min(current_work()->threads(), most_computing);
  const std::size_t threads = std::min(items, std::max({std::size_t{1}, computing, place.volume().parallel_reads()}));
  Turns turns(items);
  if (threads > 0) parallel_for(threads, threads, [&](auto... /*numbers*/) { turns.work_through(work); });
  turns.rethrow();
}

std::string read_bytes(const Location& path, std::int64_t offset, std::int64_t size) {
  const auto file = open_file(path);
  if (offset < 0 || size < 0 || size > file->size() - offset) {
    throw Error(fmt::format("cannot read {}", path.string()),
                {.cause = fmt::format("it is cut off (truncated) or damaged: it has {} bytes, and {} are wanted at {}",
                                      with_commas(file->size()), with_commas(size), with_commas(offset)),
                 .works = "download or copy it again"});
  }
  std::string bytes = file->read_text(offset, size);
  if (offset == 0) refuse_lfs_pointer(path, bytes);
  return bytes;
}

void refuse_lfs_pointer(const Location& path, std::string_view start) {
  if (!start.starts_with("version https://git-lfs")) return;
  throw Error(fmt::format("cannot read {}", path.string()),
              {.cause = "it is a Git LFS pointer, not the file that it points to",
               .works = path.is_local() ? "run `git lfs pull` in its repository"
                                        : "upload the file itself, from a clone that has it"});
}

void require_inside_folder(const std::string& name, const Location& listed_in) {
  const std::vector<std::string> steps = split(name.size() < PATH_MAX ? name : "", '/');
  const auto refuse = [&](const std::string& cause) {
    throw Error(fmt::format("the file name {} could lead out of the checkpoint's folder",
                            Data(name.substr(0, PATH_MAX)).json()),
                {.where = listed_in.string(), .cause = cause});
  };
  if (contains(steps, "") || contains(steps, "..") || contains(steps, ".") || contains(name, '\0')) refuse("");
  Location folder = listed_in.parent_path();
  for (std::size_t i = 0; i + 1 < steps.size(); ++i) {
    std::error_code absent;
    folder = folder / steps[i];
    if (is_symlink(folder, absent)) refuse(fmt::format("{} is a link", folder.string()));
    if (absent) return;
  }
}

std::string read_text_file(const Location& path, std::int64_t max_bytes) {
  std::string text = Originals::Parsing::through(path, [&] {
    const auto file = open_file(path);
    if (file->size() > max_bytes) {
      throw Error(
          fmt::format("{} is too large", path.string()),
          {.cause = fmt::format("it has {}, and the limit is {}", human_bytes(file->size()), human_bytes(max_bytes))});
    }
    return file->read_text(0, file->size());
  });
  refuse_lfs_pointer(path, text);
  // No text holds a zero byte, and UTF-16 has many.
  const auto bad = std::find(text.begin(), utf8::find_invalid(text.begin(), text.end()), '\0');
  if (bad != text.end()) {
    throw Error(fmt::format("{} is not UTF-8 text", path.string()),
                {.where = fmt::format("{}:{}", path.string(), 1 + std::count(text.begin(), bad, '\n')),
                 .cause = "it is in another encoding, such as UTF-16 or Windows-1252, or it is damaged",
                 .works = "save it as UTF-8"});
  }
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return text;
}

Data read_json_file(const Location& path) {
  return parse_edited_json(read_text_file(path, max_json_bytes), path.string());
}

Data read_toml_file(const std::filesystem::path& path) {
  constexpr std::int64_t max_toml_bytes = 1'000'000;
  return parse_toml(read_text_file(path, max_toml_bytes), path.string());
}

}  // namespace shardwright
