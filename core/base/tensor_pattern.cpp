#include "base/tensor_pattern.hpp"

#include <shardwright/module.hpp>
#include <shardwright/text.hpp>

namespace shardwright {
namespace {

/// Matches `items` against `pattern`, in which a wildcard stands for any run of items. Going back only to the
/// last wildcard is enough, and keeps this quadratic at worst.
template <class Sequence, class IsWildcard, class Fits>
bool glob(const Sequence& pattern, const Sequence& items, IsWildcard is_wildcard, Fits fits) {
  std::size_t p = 0;
  std::size_t after_wildcard = 0;
  std::size_t retry = 0;
  for (std::size_t i = 0; i < items.size();) {
    if (p < pattern.size() && is_wildcard(pattern[p])) {
      after_wildcard = ++p;
      retry = i;
    } else if (p < pattern.size() && fits(pattern[p], items[i])) {
      ++p;
      ++i;
    } else if (after_wildcard > 0) {
      p = after_wildcard;
      i = ++retry;
    } else {
      return false;
    }
  }
  while (p < pattern.size() && is_wildcard(pattern[p])) ++p;
  return p == pattern.size();
}

bool name_matches(const std::string& pattern, const std::string& name) {
  return glob(
      pattern, name, [](char c) { return c == '*'; }, std::equal_to{});
}

}  // namespace

bool path_matches(std::string_view pattern, std::string_view path) {
  std::vector<std::string> names = split(pattern, '.');
  // "a.**" is what lies below a, not a itself.
  if (names.back() == "**") names.emplace_back("*");
  return glob(
      names, split(path, '.'), [](const std::string& name) { return name == "**"; }, name_matches);
}

bool names_tensor(const std::string& pattern, const std::string& name) {
  return pattern == name || path_matches(pattern, name) || path_matches(pattern + ".**", name);
}

}  // namespace shardwright
