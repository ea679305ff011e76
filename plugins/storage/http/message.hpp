// Requests and replies, as values.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace shardwright::http {

using Headers = std::vector<std::pair<std::string, std::string>>;

struct Request {
  std::string method = "GET";
  /// Already escaped. Its path is sent as it is, dots and all.
  std::string url{};
  /// Host, User-Agent, Content-Length and Accept-Encoding are added unless they are here. Content-Type is not.
  Headers headers{};
  /// Headers that go only to the origin of `url`, and whose values no error shows.
  Headers credentials{};
  /// Further words that no error may show, even if the server echoes them.
  std::vector<std::string> secrets{};
  /// Must outlive the call that sends it.
  std::span<const std::byte> body{};
  /// Only a GET or a HEAD does. Otherwise the redirect is the reply.
  bool follows_redirects = false;
};

struct Reply {
  int status = 0;
  /// Their names are in lower case.
  Headers headers{};
  /// Of a reply that is no success, only the start.
  std::string body{};
  /// Who answered, after any redirects. It may be signed, so an error shows only its origin.
  std::string url{};
  /// The request's `url`.
  std::string first_url{};
  /// The request's secrets and credentials, and the values in its signed addresses.
  std::vector<std::string> secrets{};

  bool is_success() const { return status >= 200 && status < 300; }
  bool is_redirect() const;
  /// Empty if there is none. `name` is in lower case.
  std::string header(std::string_view name) const;
  /// Any text of the server's, made fit for an error: one short line of plain text, without secrets.
  std::string quote(std::string_view text) const;
  /// "https://host answered 503"
  std::string summary() const;
};

}  // namespace shardwright::http
