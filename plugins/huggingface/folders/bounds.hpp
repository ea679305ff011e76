// How far a link in a model's folder may lead. An upload could otherwise slip any file of this machine into an output.
#pragma once

#include <filesystem>
#include <shardwright/location.hpp>
#include <string>

namespace shardwright::huggingface {

class Bounds {
 public:
  explicit Bounds(const Location& folder);

  /// Why what `path` leads to is not the model's own; empty if it is. `path` exists, and is spelt as below the folder.
  std::string breach_by(const Location& path) const;

 private:
  bool is_in_repository(const std::filesystem::path& path, const std::filesystem::path& target) const;

  Location spelt_;
  /// Empty in a storage that has no links.
  std::filesystem::path folder_;
  /// The folder's repository in the Hugging Face cache, if it lies in one.
  std::filesystem::path repository_;
};

/// A path that starts at the root and has no `.`, `..` or closing slash. Links are not followed.
Location spelt_out(const Location& path);

/// Whether `inner` is spelt as `outer` or as a path below it.
bool is_spelt_within(const Location& inner, const Location& outer);

}  // namespace shardwright::huggingface
