#include "cost/shipped.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/files.hpp>
#include <shardwright/host.hpp>
#include <shardwright/tables.hpp>
#include <shardwright/text.hpp>
#include <shardwright/toml.hpp>

namespace shardwright::cost {
namespace fs = std::filesystem;
namespace {

constexpr int max_extensions = 8;

}  // namespace

std::vector<std::string> Shelf::names() const {
  std::vector<std::string> all;
  for (const fs::path& file : list_folder(shipped_data_folder() / folder)) {
    if (file.extension() == ".toml") all.push_back(file.stem());
  }
  return all;
}

fs::path Shelf::find(const std::string& name, const fs::path& base) const {
  const std::vector<std::string> all = names();
  // `H100` serves for `H100-80GB`, as long as no other name differs from it only in one suffix.
  for (const bool drops_suffix : {false, true}) {
    std::vector<std::string> meant;
    std::ranges::copy_if(all, std::back_inserter(meant), [&](const std::string& own) {
      return lower(drops_suffix ? own.substr(0, own.rfind('-')) : own) == lower(name);
    });
    if (meant.size() == 1) return shipped_data_folder() / folder / (meant.front() + ".toml");
  }
  const fs::path own = typed_path(name, base);
  return fs::is_regular_file(own) ? own : fs::path();
}

fs::path Shelf::locate(const std::string& name, const fs::path& base, const std::string& where) const {
  if (fs::path file = find(name, base); !file.empty()) return file;
  throw Error(fmt::format("unknown {} `{}`", noun, name),
              {.where = where, .works = suggest(name, names()) + "; or the path of a TOML file of your own"});
}

Data Shelf::read(const fs::path& file, int depth) const {
  Data own = read_toml_file(file);
  const Data& parent = own["extends"];
  if (parent.is_null()) return own;
  if (depth > max_extensions) throw Error(fmt::format("{} extends itself", file.string()), {.where = parent.origin()});
  return overlaid(read(locate(parent.as_text(), file.parent_path(), parent.origin()), depth + 1), own);
}

}  // namespace shardwright::cost
