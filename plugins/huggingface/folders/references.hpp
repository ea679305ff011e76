// The files and subfolders that a model's configs and code name, or that its library looks for.
#pragma once

#include <functional>
#include <set>
#include <shardwright/account.hpp>
#include <shardwright/data.hpp>
#include <shardwright/location.hpp>
#include <string>

namespace shardwright::huggingface {

inline constexpr std::string_view pipeline_index_name = "model_index.json";
inline constexpr std::string_view modules_name = "modules.json";

struct References {
  /// Relative to the folder, with no closing slash. None is hidden, and none leads out by its spelling.
  std::set<std::string> names;
  /// Those of them that only a loader's convention names.
  std::set<std::string> by_convention;
  /// For the parts that a list of them puts where nothing is taken from.
  std::vector<Account::Objection> objections;

  bool has_below(const std::string& folder) const;
};

/// Without `is_whole_folder`, only what is named by the files that come with one file of weights.
References references_in(const Location& folder, bool is_whole_folder);

/// A config, or null if it is absent or unreadable: whoever needs it will say so.
Data config_if_readable(const Location& path);

/// The subfolders that a list of parts names and that must have files, each with its list's name.
std::vector<std::pair<std::string, std::string_view>> needed_parts(const std::function<Data(std::string_view)>& config);

/// The subfolder with the main model of a diffusers pipeline or a sentence-transformers model; empty if the folder
/// itself has it. `config` gives a file by its name, or null.
std::string main_component(const std::function<Data(std::string_view)>& config);

}  // namespace shardwright::huggingface
