// Where huggingface_hub keeps its cache and its token. The storage for hf:// asks too.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <initializer_list>
#include <shardwright/files.hpp>
#include <string>
#include <string_view>

namespace shardwright::huggingface {

/// As huggingface_hub reads its variables: `$NAME` and `${NAME}` are replaced, if they are set.
inline std::string with_variables(std::string_view text) {
  std::string expanded;
  for (std::size_t at = text.find('$'); at != std::string_view::npos; at = text.find('$')) {
    expanded += text.substr(0, at);
    text.remove_prefix(at);
    const std::size_t braces = text.starts_with("${") ? 1 : 0;
    const auto* const end = std::find_if(text.begin() + 1 + braces, text.end(),
                                         [](unsigned char c) { return std::isalnum(c) == 0 && c != '_'; });
    const std::string name(text.begin() + 1 + braces, end);
    const char* value = braces == 0 || (end != text.end() && *end == '}') ? std::getenv(name.c_str()) : nullptr;
    expanded += value != nullptr ? value : "$";
    text.remove_prefix(value != nullptr ? 1 + name.size() + 2 * braces : 1);
  }
  return expanded + std::string(text);
}

/// What the first of `variables` that is set names, or else `name` in the library's home folder.
inline std::filesystem::path place_in_home(std::initializer_list<const char*> variables, const std::string& name) {
  const auto named_by = [](const char* variable) {
    const char* value = std::getenv(variable);
    return value != nullptr && *value != 0 ? typed_path(with_variables(value), {}) : std::filesystem::path();
  };
  for (const char* variable : variables) {
    if (std::filesystem::path place = named_by(variable); !place.empty()) return place;
  }
  if (const auto home = named_by("HF_HOME"); !home.empty()) return home / name;
  const std::filesystem::path caches = named_by("XDG_CACHE_HOME");
  return (caches.empty() ? typed_path("~/.cache", {}) : caches) / "huggingface" / name;
}

}  // namespace shardwright::huggingface
