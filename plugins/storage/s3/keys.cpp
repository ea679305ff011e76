#include "keys.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <shardwright/error.hpp>

namespace shardwright::s3 {
namespace {

Keys checked_keys(Keys keys, const char* secret_name) {
  const auto refuse = [&](const std::string& cause, const std::string& works) {
    throw Error("cannot use the AWS keys", {.where = keys.origin, .cause = cause, .works = works});
  };
  if (keys.secret.empty()) refuse("there is a key id, but no secret", fmt::format("set {} too", secret_name));
  if (std::ranges::any_of(keys.id + keys.secret + keys.token, [](unsigned char c) { return c < ' '; }))
    refuse("a key or the token has a line break or a control character", "each on one line");
  return keys;
}

Keys keys_of_environment() {
  const std::string old_token = variable("AWS_SECURITY_TOKEN");
  return checked_keys({.id = variable("AWS_ACCESS_KEY_ID"),
                       .secret = variable("AWS_SECRET_ACCESS_KEY"),
                       .token = old_token.empty() ? variable("AWS_SESSION_TOKEN") : old_token,
                       .origin = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"},
                      "AWS_SECRET_ACCESS_KEY");
}

Keys keys_of_section(const Section& section, const std::string& profile, const std::string& path) {
  const std::string old_token = section["aws_security_token"];
  return checked_keys({.id = section["aws_access_key_id"],
                       .secret = section["aws_secret_access_key"],
                       .token = old_token.empty() ? section["aws_session_token"] : old_token,
                       .origin = fmt::format("the profile `{}` in {}", profile, path)},
                      "aws_secret_access_key");
}

[[noreturn]] void refuse_provider(const std::string& where, const std::string& provider, const std::string& profile) {
  throw Error(
      "cannot get the AWS keys",
      {.where = where,
       .cause = fmt::format("they come from {}, and only keys in the environment or in a file are read", provider),
       .works = "run this first: " + exporting_command(profile)});
}

void refuse_if_set(const Profile& profile, const std::string& setting, const std::string& provider) {
  if (!profile[setting].empty()) refuse_provider(profile.origin_of(setting), provider, profile.name);
}

}  // namespace

std::string exporting_command(const std::string& profile) {
  const std::string choice = profile == "default" ? "" : fmt::format(" --profile '{}'", profile);
  return fmt::format("`eval \"$(aws configure export-credentials{} --format env)\"`", choice);
}

// The order is botocore's.
Keys find_keys(const Profile& profile) {
  if (!variable("AWS_ACCESS_KEY_ID").empty()) return keys_of_environment();
  refuse_if_set(profile, "web_identity_token_file", "a web identity");
  refuse_if_set(profile, "role_arn", "a role");
  if (!variable("AWS_WEB_IDENTITY_TOKEN_FILE").empty())
    refuse_provider("AWS_WEB_IDENTITY_TOKEN_FILE", "a web identity", profile.name);
  refuse_if_set(profile, "sso_account_id", "SSO");
  refuse_if_set(profile, "sso_role_name", "SSO");
  if (!profile.credentials["aws_access_key_id"].empty())
    return keys_of_section(profile.credentials, profile.name, profile.credentials_path);
  refuse_if_set(profile, "login_session", "a console login");
  refuse_if_set(profile, "credential_process", "a program");
  if (!profile.config["aws_access_key_id"].empty())
    return keys_of_section(profile.config, profile.name, profile.config_path);
  refuse_if_set(profile, "sso_session", "SSO");
  refuse_if_set(profile, "sso_start_url", "SSO");
  return {.origin = fmt::format("AWS_ACCESS_KEY_ID or the profile `{}` in {}", profile.name, profile.credentials_path)};
}

}  // namespace shardwright::s3
