#include "model/prefix.hpp"

#include <algorithm>
#include <shardwright/text.hpp>

#include "model/conventions.hpp"

namespace shardwright {

Prefix::Prefix(std::string usual, const std::vector<std::string>& first, const Assembler& assembler,
               const std::string& within, const std::vector<std::string>& towers)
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
      if (at == std::string::npos || (shortest && at > shortest->size())) continue;
      std::string before = entry.first.substr(0, std::max<std::size_t>(at, 1) - 1);
      const auto is_tower = [&](const std::string& word) { return ends_like_any(towers, word); };
      if (std::ranges::none_of(split(before, '.'), is_tower)) shortest = std::move(before);
    }
  }
  found_ = shortest.value_or(assembler.stores(usual_) ? usual_ : "");
}

bool Prefix::has_usual(const std::string& path) const { return usual_.empty() || path.starts_with(usual_ + "."); }

std::string Prefix::without_usual(const std::string& path) const {
  return !usual_.empty() && has_usual(path) ? path.substr(usual_.size() + 1) : path;
}

std::string Prefix::locate(const std::string& written) const {
  // A head lies beside the rest, or further out. Where the rest has no usual prefix, the head's path says so.
  constexpr std::string_view outside = "../";
  const bool is_outside = written.starts_with(outside);
  if (!is_outside && has_usual(written)) return join_path(found_, without_usual(written));
  std::string path = written.substr(is_outside ? outside.size() : 0);
  for (std::string outer = found_; outer.find('.') != std::string::npos;) {
    outer.resize(outer.rfind('.'));
    if (assembler_.stores(join_path(outer, path))) return join_path(outer, path);
  }
  // Some files keep it among the rest.
  return !assembler_.stores(path) && assembler_.stores(join_path(found_, path)) ? join_path(found_, path) : path;
}

}  // namespace shardwright
