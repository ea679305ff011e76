// Web addresses, and which of them may be contacted.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace shardwright::http {

/// Its parts stay escaped.
struct Url {
  /// "http" or "https".
  std::string scheme{};
  /// In lower case, with the port unless it is the scheme's own: the value of a Host header.
  std::string authority{};
  std::string host{};
  /// Starts with a slash.
  std::string path{};
  std::string query{};
  /// `name:password`, if the address has that before its host.
  std::string user{};

  std::string origin() const { return scheme + "://" + authority; }
  /// Without the user.
  std::string string() const { return origin() + path + (query.empty() ? "" : "?" + query); }
  std::string with_user() const;
};

/// Nothing unless it is an http or https address. With `base`, `text` may be relative to that.
std::optional<Url> parse_url(const std::string& text, const std::string& base = {});

/// Percent-encodes all but letters, digits and `-._~`.
std::string escape(std::string_view text);
/// The same, but slashes stay.
std::string escape_path(std::string_view path);
std::string unescape(std::string_view text);

/// Whether a host is link-local, or one where a cloud serves an instance's credentials. Names are not resolved.
bool is_metadata_address(const std::string& host);

}  // namespace shardwright::http
