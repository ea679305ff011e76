// What `hf://[datasets/]org/name[@revision][/path]` names.
#pragma once

#include <filesystem>
#include <string>

namespace shardwright::hub {

struct Address {
  /// "models", "datasets", "spaces" or "kernels".
  std::string kind = "models";
  /// `org/name`
  std::string id{};
  /// Empty for the default branch.
  std::string revision{};
  /// The repository's top folder in the volume: `/org/name@refs/pr/1`.
  std::filesystem::path root{};

  /// From a volume's path. Throws if that names no repository.
  static Address of(const std::filesystem::path& path);

  /// The repository, or a file in it, as a user would type it.
  std::string typed(const std::string& file = {}) const;
  /// Where its page is, below the endpoint.
  std::string page() const { return kind == "models" ? "/" + id : "/" + kind + "/" + id; }
};

}  // namespace shardwright::hub
