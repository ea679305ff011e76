// Text files, which are UTF-8.
#include <fmt/format.h>
#include <utf8.h>

#include <shardwright/error.hpp>

#include "base/parse.hpp"
#include "base/text.hpp"
#include "storage/reading.hpp"

namespace shardwright {

std::string read_text_file(const Location& path, std::int64_t max_bytes) {
  const auto file = open_file(path);
  if (file->size() > max_bytes) {
    throw Error(
        fmt::format("{} is too large", path.string()),
        {.cause = fmt::format("it has {}, and the limit is {}", human_bytes(file->size()), human_bytes(max_bytes))});
  }
  std::string text = file->read_text(0, file->size());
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
