// shardwright.json, and the seal by which it and the rank headers checksum themselves.
#pragma once

#include <shardwright/format.hpp>
#include <span>
#include <string>

namespace shardwright {

inline constexpr std::int64_t native_version = 1;

struct Manifest {
  /// Tells the files of different jobs apart.
  std::uint64_t job = 0;
  Plan plan;
  std::vector<SideFile> side_files;
  Data metadata;
};

/// With a job id of 0, until with_job() fills it in.
std::string manifest_text(const Plan& plan, const Checkpoint& output);
std::string with_job(std::string manifest, std::uint64_t job);
/// Where the digits of the job id start.
std::size_t job_position(std::string_view manifest);
Manifest read_manifest(const Location& path);

/// Sealed JSON starts with the key "checksum". Its value is the checksum of the text with zeros in its place.
inline constexpr std::string_view unsealed = "0000000000000000";
void seal(std::span<char> json);
bool is_sealed(const std::string& json);

}  // namespace shardwright
