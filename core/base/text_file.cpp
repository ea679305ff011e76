// Text files as editors save them.
#include <fmt/format.h>
#include <iconv.h>

#include <memory>
#include <shardwright/error.hpp>

#include "base/file.hpp"
#include "base/text.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

std::string from_utf16(std::string text, const char* encoding, const fs::path& path) {
  // Two bytes become three at most. Memory that is never reached costs nothing.
  std::size_t to_left = text.size() / 2 * 3;
  const auto out = std::make_unique_for_overwrite<char[]>(to_left);
  char* from = text.data();
  char* to = out.get();
  std::size_t from_left = text.size();
  iconv_t converter = iconv_open("UTF-8", encoding);
  const bool opened = reinterpret_cast<std::intptr_t>(converter) != -1;
  if (opened) {
    iconv(converter, &from, &from_left, &to, &to_left);
    iconv_close(converter);
  }
  if (from_left > 0) {
    throw Error(fmt::format("cannot read {}", path.string()),
                {.cause = "it looks like UTF-16, but does not decode", .works = "save it as UTF-8"});
  }
  std::string().swap(text);
  return {out.get(), to};
}

}  // namespace

std::string read_text_file(const fs::path& path, std::int64_t max_bytes) {
  const File file(path, File::Mode::read);
  if (file.size() > max_bytes) {
    throw Error(
        fmt::format("{} is too large", path.string()),
        {.cause = fmt::format("it has {}, and the limit is {}", human_bytes(file.size()), human_bytes(max_bytes))});
  }
  std::string text = file.read_text(0, file.size());
  refuse_lfs_pointer(path, text);
  if (text.size() >= 2) {
    const bool little = text.starts_with("\xFF\xFE") || (text[0] != 0 && text[1] == 0);
    const bool big = text.starts_with("\xFE\xFF") || (text[0] == 0 && text[1] != 0);
    if (little || big) text = from_utf16(std::move(text), little ? "UTF-16LE" : "UTF-16BE", path);
  }
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return text;
}

}  // namespace shardwright
