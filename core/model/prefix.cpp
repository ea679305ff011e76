#include "model/prefix.hpp"

#include <algorithm>

namespace shardwright {

Prefix::Prefix(std::string usual, const std::vector<std::string>& first, const Assembler& assembler,
               const std::string& within)
    : usual_(std::move(usual)), found_(usual_), assembler_(assembler) {
  if (!assembler.has_weights() ||
      std::ranges::any_of(first, [&](const std::string& path) { return assembler.stores(join_path(within, path)); }))
    return;
  if (!within.empty()) {
    found_.clear();
    return;
  }
  // The shortest, since an extra layer deep inside may have a module of the same name.
  std::optional<std::string> shortest;
  for (const std::string& path : first) {
    const std::string bare = "." + without_usual(path) + ".";
    for (const auto& entry : assembler.unclaimed()) {
      const std::size_t at = ("." + entry.first).find(bare);
      if (at != std::string::npos && (!shortest || at <= shortest->size()))
        shortest = entry.first.substr(0, std::max<std::size_t>(at, 1) - 1);
    }
  }
  found_ = shortest.value_or(assembler.stores(usual_) ? usual_ : "");
}

bool Prefix::has_usual(const std::string& path) const { return usual_.empty() || path.starts_with(usual_ + "."); }

std::string Prefix::without_usual(const std::string& path) const {
  return !usual_.empty() && has_usual(path) ? path.substr(usual_.size() + 1) : path;
}

std::string Prefix::locate(const std::string& path) const {
  if (has_usual(path)) return join_path(found_, without_usual(path));
  // A head lies beside the rest, or further out.
  for (std::string outer = found_; outer.find('.') != std::string::npos;) {
    outer.resize(outer.rfind('.'));
    if (assembler_.stores(join_path(outer, path))) return join_path(outer, path);
  }
  return path;
}

}  // namespace shardwright
