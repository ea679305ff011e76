// What holds for a library's models whatever their family (docs/families.md).
#pragma once

#include <filesystem>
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
  friend Data conventions_in(const Registry& registry);
  friend Data arrangements_in(const Registry& registry);

  Data description_;
  Data arrangements_;
};

}  // namespace shardwright
