// What holds for a library's models whatever their family (docs/families.md).
#pragma once

#include <filesystem>
#include <map>
#include <mutex>
#include <shardwright/config.hpp>
#include <shardwright/extension.hpp>
#include <shardwright/registry.hpp>

namespace shardwright {

inline constexpr std::string_view conventions_ending = ".conventions.toml";

class Conventions final : public Extension {
 public:
  static constexpr std::string_view category = "conventions";

  explicit Conventions(const std::filesystem::path& file);

  /// What configs call a thing that the host reads itself: an entry of [keys]. Null if none that is loaded says.
  static const Data& key(const Registry& registry, std::string_view thing);

 private:
  /// Every family starts from what this gives.
  friend const Data& conventions_in(const Registry& registry);
  friend const Data& arrangements_in(const Registry& registry);

  /// Families have no use for the arrangements, and each starts as a copy of the description.
  struct Tables {
    Data description;
    Data arrangements;
  };

  /// Of all that are loaded. They last as long as the registry.
  static const Tables& together(const Registry& registry);

  Tables own_;
  /// The first that is loaded keeps the tables of all, by how many there were.
  mutable std::mutex mutex_;
  mutable std::map<std::size_t, Tables> together_;
};

}  // namespace shardwright
