// One request and its reply, by libcurl.
#pragma once

#include <curl/curl.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "message.hpp"
#include "trust.hpp"
#include "url.hpp"

namespace shardwright::http {

/// Why no whole reply came.
struct Mishap {
  enum class Kind : std::uint8_t { none, unreachable, broken, silent, untrusted, forbidden };

  Kind kind = Kind::none;
  std::string text{};
};

struct Exchange {
  const Request& request;
  const Url& url;
  const Trust& trust;
  std::chrono::milliseconds connect_timeout;
  std::chrono::milliseconds silence_timeout;
  /// Gets the body bit by bit, once the reply has its headers. False means that no more is wanted.
  std::function<bool(std::string_view)> take;
  /// Called about ten times a second. What either function throws ends the exchange.
  std::function<void()> poll;
};

/// Keeps its sockets open between requests. One thread at a time uses it.
class Connection {
 public:
  Connection();

  /// Gives `reply` its status and its headers.
  Mishap perform(const Exchange& exchange, Reply& reply);

 private:
  std::unique_ptr<CURLM, decltype(&curl_multi_cleanup)> multi_;
  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> easy_;
};

}  // namespace shardwright::http
