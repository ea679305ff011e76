// Blocking HTTP requests on reused connections, tried again when a failure may pass.
//
//   const Reply reply = client.send({.failure = "cannot list " + name, .request = [&] { return sign(url); }});
//   if (!reply.is_success()) throw refusal(reply);
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <shardwright/error.hpp>
#include <shardwright/storage.hpp>
#include <string>
#include <vector>

#include "environment.hpp"
#include "message.hpp"
#include "per_process.hpp"
#include "pool.hpp"
#include "trust.hpp"
#include "url.hpp"

namespace shardwright::http {

/// Where a redirect leads. Throws, with `failure` as the first line, if it may not be followed.
Url redirect_target(const Reply& redirect, const std::string& failure);

struct Settings {
  /// The service's own variables that name a bundle of certificates. SSL_CERT_FILE and the like come after them.
  std::vector<std::string> ca_variables{};
  /// A bundle that the service's settings name. It counts if none of `ca_variables` is set.
  std::string ca_file{};
  /// What to check if the server is not there, for an error's `works`: "check HF_ENDPOINT".
  std::string if_unreachable{};
  /// What the service's settings ask for, or 0. SHARDWRIGHT_HTTP_ATTEMPTS counts first.
  int attempts = 0;
};

enum class Repeat : std::uint8_t {
  no,
  /// After a pause, as for an error in the body of a 200.
  later,
  /// The next request will differ, in its address or its keys. So this one does not count as an attempt.
  changed,
};

struct Call {
  /// The first line of an error: "cannot read s3://bucket/key".
  std::string failure{};
  /// Called for each attempt, so that it can be signed or resolved anew. What it throws ends the call.
  std::function<Request()> request{};
  /// Sees each whole reply but 408, 429 and those 5xx that are tried again anyway. What it throws ends the call.
  std::function<Repeat(const Reply&)> should_repeat{};
  /// A longer body is an error.
  std::int64_t max_body_bytes = 64 << 20;
};

/// Any thread may call it. SHARDWRIGHT_HTTP_ATTEMPTS and SHARDWRIGHT_HTTP_TIMEOUT (seconds of silence) are read as it
/// is made. The waits between attempts are fractions of the time-out, so a short one makes them short too.
class Client {
 public:
  explicit Client(Settings settings);
  ~Client();

  /// Returns the first reply that is not worth repeating, whatever its status. Throws Cancelled, or an Error once the
  /// attempts are spent. Calls that are under way then throw too, and later ones get one attempt until one succeeds.
  Reply send(const Call& call) const;

  /// The same for a GET of `range`. The Range header is added after `call.request`, and a reply that is cut off goes on
  /// from where it stopped. `accept` sees the headers of each success, with the range that is still wanted, and throws
  /// to refuse the body. If a success is returned, the range is filled.
  using Accept = std::function<void(const Reply&, const ByteRange&)>;
  Reply download(const Call& call, const ByteRange& range, const Accept& accept) const;

  const Pool& pool() const { return pool_; }

 private:
  struct Shared;
  class Attempts;

  Settings settings_;
  Trust trust_;
  int attempts_;
  std::chrono::milliseconds timeout_;
  PerProcess<Shared> shared_;
  /// Last, so that its threads end first.
  Pool pool_;
};

}  // namespace shardwright::http
