// The keys that sign requests, from where AWS's own clients look for them. Nothing is asked of any server.
#pragma once

#include <string>

#include "profile.hpp"

namespace shardwright::s3 {

struct Keys {
  /// Empty if there are none. Requests are then not signed.
  std::string id{};
  std::string secret{};
  std::string token{};
  /// For errors: where they were found, or were looked for.
  std::string origin{};
};

/// Throws if AWS's clients would get them from a program or a service, since any others would be somebody else's.
Keys find_keys(const Profile& profile);

/// The command that puts a profile's keys into the environment, however it gets them.
std::string exporting_command(const std::string& profile);

}  // namespace shardwright::s3
