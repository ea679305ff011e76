// Folders, and where a path leads.
#include <dirent.h>
#include <fmt/format.h>

#include <cctype>
#include <climits>
#include <cstdlib>
#include <memory>
#include <shardwright/error.hpp>

#include "base/file.hpp"
#include "base/text.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

/// Such as `s3` in s3://bucket; empty if there is none. Python's Path leaves only one of the two slashes.
std::string scheme_of(const std::string& text) {
  const std::string scheme = text.substr(0, text.find(":/"));
  const auto is_allowed = [](unsigned char c) { return std::isalnum(c) != 0 || c == '+' || c == '-' || c == '.'; };
  const bool is_scheme = scheme != text && scheme.size() > 1 &&
                         std::isalpha(static_cast<unsigned char>(scheme[0])) != 0 &&
                         std::ranges::all_of(scheme, is_allowed);
  return is_scheme ? scheme : "";
}

}  // namespace

void require_inside_folder(const std::string& name, const fs::path& listed_in) {
  const std::vector<std::string> steps = split(name.size() < PATH_MAX ? name : "", '/');
  const auto refuse = [&](const std::string& cause) {
    throw Error(fmt::format("the file name {} could lead out of the checkpoint's folder",
                            Data(name.substr(0, PATH_MAX)).json()),
                {.where = listed_in.string(), .cause = cause});
  };
  if (contains(steps, "") || contains(steps, "..") || contains(steps, ".") || contains(name, '\0')) refuse("");
  fs::path folder = listed_in.parent_path();
  for (std::size_t i = 0; i + 1 < steps.size(); ++i) {
    std::error_code absent;
    folder /= steps[i];
    if (fs::is_symlink(folder, absent)) refuse(fmt::format("{} is a link", folder.string()));
    if (absent) return;
  }
}

std::vector<fs::path> list_folder(const fs::path& folder) {
  // libstdc++'s directory_iterator ends the program if memory runs out.
  const std::unique_ptr<DIR, decltype([](DIR* open) { ::closedir(open); })> listing(::opendir(folder.c_str()));
  if (!listing) fail_with_errno("list", folder);
  std::vector<fs::path> entries;
  for (errno = 0; const dirent* entry = ::readdir(listing.get()); errno = 0) {
    if (const std::string_view name = entry->d_name; name != "." && name != "..") entries.push_back(folder / name);
  }
  if (errno != 0) fail_with_errno("list", folder);
  std::ranges::sort(entries, [](const fs::path& a, const fs::path& b) { return natural_less(a.native(), b.native()); });
  return entries;
}

bool lies_within(const fs::path& inner, const fs::path& outer) {
  const fs::path relative =
      fs::weakly_canonical(fs::absolute(inner)).lexically_relative(fs::weakly_canonical(fs::absolute(outer)));
  return !relative.empty() && *relative.begin() != "..";
}

fs::path typed_path(const std::string& text, const fs::path& base) {
  if (const std::string scheme = scheme_of(text); !scheme.empty()) {
    throw Error(fmt::format("cannot use {}", text),
                {.cause = fmt::format("no plugin serves the scheme `{}`", scheme),
                 .works = "a plain path on this machine; copy the files from or to there with another tool"});
  }
  const char* home = std::getenv("HOME");
  if (home != nullptr && (text == "~" || text.starts_with("~/"))) return home + text.substr(1);
  return base / text;
}

}  // namespace shardwright
