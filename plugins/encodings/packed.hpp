// What the shipped encodings share.
#pragma once

#include <algorithm>
#include <shardwright/encoding.hpp>
#include <shardwright/plugin.hpp>
#include <string>

namespace shardwright::encodings {

inline std::int64_t groups_of(std::int64_t size, std::int64_t group) {
  return size / group + (size % group > 0 ? 1 : 0);
}

/// `name` with another ending. Nothing if it does not end in `from`.
inline std::optional<std::string> renamed(const std::string& name, std::string_view from, std::string_view to) {
  if (!name.ends_with(from)) return std::nullopt;
  return name.substr(0, name.size() - from.size()).append(to);
}

[[noreturn]] inline void refuse(const Data& config, const std::string& key, const std::string& works) {
  throw Error("`" + key + "` = " + config[key].json() + " is not implemented",
              {.where = config[key].origin(), .works = works});
}

/// Whether one of the config's lists of plain modules names this weight. The lists hold pieces of paths, globs and
/// simple regular expressions; here each means its words, in order.
inline bool is_exempt(const std::string& weight, const Data& config) {
  for (const char* key : {"modules_to_not_convert", "ignore", "ignored_layers"}) {
    for (std::string pattern : config[key].as_texts()) {
      if (pattern.starts_with("re:")) pattern.erase(0, 3);
      std::ranges::replace_if(
          pattern, [](char c) { return c == '*' || c == '$' || c == '^' || c == '\\'; }, '.');
      const std::string path = "." + weight + ".";
      std::size_t at = 0;
      for (std::size_t start = 0, end = 0; start < pattern.size() && at != std::string::npos; start = end + 1) {
        end = std::min(pattern.find('.', start), pattern.size());
        if (end > start) at = path.find("." + pattern.substr(start, end - start) + ".", at);
      }
      if (at != std::string::npos) return true;
    }
  }
  return false;
}

/// For each of a weight's local indices along `dim`, the local index in `packed` of what covers it.
inline std::vector<std::int64_t> places(const Array& weight, std::size_t dim, const Array& packed,
                                        std::size_t packed_dim, std::int64_t group) {
  std::vector<std::int64_t> all = weight.indices(dim);
  for (std::int64_t& index : all) index = local_index(packed.region[packed_dim], index / group);
  return all;
}

}  // namespace shardwright::encodings
