// The files that travel with the weights.
#pragma once

#include <shardwright/format.hpp>
#include <string_view>

#include "checkpoint/folders/file_names.hpp"

namespace shardwright {

inline constexpr std::string_view config_name = "config.json";
inline constexpr std::string_view adapter_config_name = "adapter_config.json";
inline constexpr std::string_view manifest_name = "shardwright.json";

/// What the user asked for, of the files that would not travel by themselves.
struct FileChoices {
  bool follows_links = false;
  /// Shell patterns for names below the model's folder.
  std::vector<std::string> keep{};
};

/// Where a side file is, unless it is a literal.
std::filesystem::path path_of(const Checkpoint& checkpoint, const SideFile& side);

/// Reads a side file, giving each stretch and its offset to `use`. Returns its checksum.
std::uint64_t stream_side_file(const Checkpoint& checkpoint, const SideFile& side,
                               const std::function<void(std::int64_t, std::span<const std::byte>)>& use);

/// What is wrong with a side file whose bytes have `checksum`; empty if nothing is.
std::string side_file_problem(const Checkpoint& checkpoint, const SideFile& side, std::uint64_t checksum);

}  // namespace shardwright
