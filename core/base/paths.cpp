// Folders, and where a path leads.
#include <dirent.h>
#include <fmt/format.h>

#include <cctype>
#include <cstdlib>
#include <memory>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "base/file.hpp"

namespace shardwright {
namespace fs = std::filesystem;

// Python's Path leaves only one of the two slashes.
std::string scheme_of(const std::string& text) {
  const std::string scheme = text.substr(0, text.find(":/"));
  const auto is_allowed = [](unsigned char c) { return std::isalnum(c) != 0 || c == '+' || c == '-' || c == '.'; };
  const bool is_scheme = scheme != text && scheme.size() > 1 &&
                         std::isalpha(static_cast<unsigned char>(scheme[0])) != 0 &&
                         std::ranges::all_of(scheme, is_allowed);
  return is_scheme ? scheme : "";
}

std::vector<std::string> names_in_folder(const fs::path& folder) {
  // libstdc++'s directory_iterator ends the program if memory runs out.
  const std::unique_ptr<DIR, decltype([](DIR* open) { ::closedir(open); })> listing(::opendir(folder.c_str()));
  if (!listing) fail_with_errno("list", folder);
  std::vector<std::string> names;
  for (errno = 0; const dirent* entry = ::readdir(listing.get()); errno = 0) {
    if (const std::string_view name = entry->d_name; name != "." && name != "..") names.emplace_back(name);
  }
  if (errno != 0) fail_with_errno("list", folder);
  return names;
}

std::vector<fs::path> list_folder(const fs::path& folder) {
  std::vector<std::string> names = names_in_folder(folder);
  std::ranges::sort(names, natural_less);
  std::vector<fs::path> entries;
  entries.reserve(names.size());
  for (const std::string& name : names) entries.push_back(folder / name);
  return entries;
}

fs::path typed_path(const std::string& text, const fs::path& base) {
  if (const std::string scheme = scheme_of(text); !scheme.empty()) {
    throw Error(fmt::format("cannot use {}", text),
                {.cause = fmt::format("it has the scheme `{}`, and only checkpoints can lie in a storage", scheme),
                 .works = "a plain path on this machine; copy the files from or to there with another tool"});
  }
  const char* home = std::getenv("HOME");
  if (home != nullptr && (text == "~" || text.starts_with("~/"))) return home + text.substr(1);
  return base / text;
}

}  // namespace shardwright
