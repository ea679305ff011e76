// Which server is meant, and how a bucket is addressed there.
#pragma once

#include <optional>
#include <string>

#include "../http/url.hpp"
#include "profile.hpp"

namespace shardwright::s3 {

struct Settings {
  /// Nothing for AWS itself.
  std::optional<http::Url> endpoint{};
  std::string region = "us-east-1";
  /// Where the user set each, for errors. Empty if not.
  std::string endpoint_origin{};
  std::string region_origin{};
  /// "path", "virtual", "auto" or empty.
  std::string addressing_style{};
  bool uses_fips = false;
  bool uses_dualstack = false;
  std::string ca_bundle{};
  /// 0 if not set.
  int max_attempts = 0;
};

/// The environment wins over the profile.
Settings settings_of(const Profile& profile);

/// Whether it can be a part of a host's name.
bool is_region(const std::string& text);

/// The address of an object, or with no key of its bucket.
http::Url address_of(const Settings& settings, const std::string& bucket, const std::string& key);

}  // namespace shardwright::s3
