// The profile that the environment chooses, from the AWS config and credentials files.
#pragma once

#include <map>
#include <string>
#include <string_view>

namespace shardwright::s3 {

/// Settings by name. A nested one is `s3.addressing_style`.
struct Section {
  std::map<std::string, std::string> values{};

  /// Empty if it is not set.
  std::string operator[](const std::string& name) const;
};

struct Profile {
  std::string name{};
  std::string credentials_path{};
  std::string config_path{};
  /// Its section in each file.
  Section credentials{};
  Section config{};
  /// The `[services NAME]` that it names.
  Section services{};

  /// The credentials file wins.
  std::string operator[](const std::string& setting) const;
  /// "`region` of the profile `dev` in ~/.aws/config"
  std::string origin_of(const std::string& setting) const;
};

/// Reads the files. Throws if they are malformed, or lack a profile that was asked for.
Profile read_profile();

/// An environment variable without the blanks around it. Empty if it is not set.
std::string variable(const char* name);

}  // namespace shardwright::s3
