#include "settings.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <shardwright/error.hpp>
#include <shardwright/files.hpp>
#include <shardwright/text.hpp>

namespace shardwright::s3 {
namespace {

constexpr std::string_view host_label_letters = "abcdefghijklmnopqrstuvwxyz0123456789-";

/// AWS's domains other than amazonaws.com, by how their regions' names start.
constexpr std::array<std::pair<std::string_view, std::string_view>, 6> partitions{{{"cn-", "amazonaws.com.cn"},
                                                                                   {"eusc-", "amazonaws.eu"},
                                                                                   {"us-iso-", "c2s.ic.gov"},
                                                                                   {"us-isob-", "sc2s.sgov.gov"},
                                                                                   {"us-isof-", "csp.hci.ic.gov"},
                                                                                   {"eu-isoe-", "cloud.adc-e.uk"}}};

struct Setting {
  std::string value{};
  std::string origin{};

  bool is_true() const { return lower(value) == "true"; }

  [[noreturn]] void refuse(const std::string& what, const std::string& works) const {
    throw Error("cannot use " + what, {.where = origin, .works = works});
  }
};

Setting look_up(std::initializer_list<const char*> variables, const Profile& profile, const std::string& name) {
  for (const char* candidate : variables) {
    if (std::string value = variable(candidate); !value.empty()) return {std::move(value), candidate};
  }
  return profile[name].empty() ? Setting{} : Setting{profile[name], profile.origin_of(name)};
}

Setting endpoint_setting(const Profile& profile) {
  if (look_up({"AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"}, profile, "ignore_configured_endpoint_urls").is_true()) return {};
  Setting found = look_up({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"}, {}, "");
  if (!found.value.empty()) return found;
  if (std::string url = profile.services["s3.endpoint_url"]; !url.empty())
    return {std::move(url), fmt::format("`[services {}]` in {}", profile["services"], profile.config_path)};
  found = look_up({}, profile, "endpoint_url");
  // Many providers' guides put it here, for a plugin of the AWS CLI. Ignoring it would send their keys to AWS.
  return found.value.empty() ? look_up({}, profile, "s3.endpoint_url") : found;
}

int attempts_of(const Setting& setting) {
  if (setting.value.empty()) return 0;
  const int attempts = is_digits(setting.value) && setting.value.size() < 7 ? std::stoi(setting.value) : 0;
  if (attempts == 0) setting.refuse(fmt::format("`{}` as a number of attempts", one_line(setting.value)), "1 or more");
  return attempts;
}

bool is_host_label(const std::string& text) {
  return !text.empty() && text.size() < 64 && text.find_first_not_of(host_label_letters) == std::string::npos &&
         text.front() != '-' && text.back() != '-';
}

http::Url aws_endpoint(const Settings& settings) {
  const auto* partition =
      std::ranges::find_if(partitions, [&](const auto& entry) { return settings.region.starts_with(entry.first); });
  return *http::parse_url(fmt::format("https://s3{}{}.{}.{}", settings.uses_fips ? "-fips" : "",
                                      settings.uses_dualstack ? ".dualstack" : "", settings.region,
                                      partition == partitions.end() ? "amazonaws.com" : partition->second));
}

bool puts_bucket_in_host(const Settings& settings, const std::string& bucket) {
  // A name with a dot would not match the server's certificate.
  if (settings.addressing_style == "path" || bucket.size() < 3 || !is_host_label(bucket)) return false;
  if (!settings.endpoint) return true;
  const std::string& host = settings.endpoint->host;
  const bool is_numeric = host.starts_with('[') || host.find_first_not_of("0123456789.") == std::string::npos;
  return settings.addressing_style == "virtual" && !is_numeric;
}

}  // namespace

bool is_region(const std::string& text) { return is_host_label(lower(text)); }

Settings settings_of(const Profile& profile) {
  Settings settings;
  if (const Setting endpoint = endpoint_setting(profile); !endpoint.value.empty()) {
    settings.endpoint = http::parse_url(endpoint.value);
    settings.endpoint_origin = endpoint.origin;
    // It is not shown, since it may hold a password.
    if (!settings.endpoint || !settings.endpoint->query.empty() || !settings.endpoint->user.empty())
      endpoint.refuse("the S3 endpoint", "an address such as https://host:9000, with no user and no query");
  }
  if (const Setting region = look_up({"AWS_REGION", "AWS_DEFAULT_REGION"}, profile, "region"); !region.value.empty()) {
    if (!is_region(region.value))
      region.refuse(fmt::format("`{}` as a region", one_line(region.value)), "a name such as eu-west-1");
    if (region.value != "aws-global") settings.region = region.value;
    settings.region_origin = region.origin;
  }
  const Setting style = look_up({}, profile, "s3.addressing_style");
  if (!contains(std::array{"", "auto", "path", "virtual"}, style.value))
    style.refuse(fmt::format("`{}` as an addressing style", one_line(style.value)), "auto, path or virtual");
  settings.addressing_style = style.value;
  settings.uses_fips = look_up({"AWS_USE_FIPS_ENDPOINT"}, profile, "use_fips_endpoint").is_true();
  settings.uses_dualstack = look_up({"AWS_USE_DUALSTACK_ENDPOINT"}, profile, "use_dualstack_endpoint").is_true() ||
                            look_up({}, profile, "s3.use_dualstack_endpoint").is_true();
  if (!profile["ca_bundle"].empty()) settings.ca_bundle = typed_path(profile["ca_bundle"], {}).string();
  settings.max_attempts = attempts_of(look_up({"AWS_MAX_ATTEMPTS"}, profile, "max_attempts"));
  return settings;
}

http::Url address_of(const Settings& settings, const std::string& bucket, const std::string& key) {
  http::Url url = settings.endpoint ? *settings.endpoint : aws_endpoint(settings);
  if (!url.path.ends_with('/')) url.path += '/';
  if (puts_bucket_in_host(settings, bucket)) {
    url.host = bucket + '.' + url.host;
    url.authority = bucket + '.' + url.authority;
  } else {
    url.path += key.empty() ? bucket : bucket + '/';
  }
  url.path += http::escape_path(key);
  return url;
}

}  // namespace shardwright::s3
