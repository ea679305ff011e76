// What a server says when it refuses a request, and what the user can do about it.
#pragma once

#include <optional>
#include <string>

#include "../http/message.hpp"
#include "client.hpp"
#include "keys.hpp"
#include "settings.hpp"

namespace shardwright::s3 {

struct Refusal {
  /// Such as `NoSuchKey`. Empty if the reply is not S3's.
  std::string code{};
  std::string message{};
  /// The bucket's, if the server names it.
  std::string region{};

  /// Whether the same request may succeed later.
  bool may_pass() const;
};

/// Nothing if the request succeeded.
std::optional<Refusal> refusal_in(const http::Reply& reply, const Request& request);

/// "cannot read s3://bucket/key"
std::string failure_of(const Request& request);

/// Whether the reply says that the bucket is not in the region that was asked.
bool is_wrong_region(const http::Reply& reply, const Refusal& refusal);

Error explained(const http::Reply& reply, const Request& request, const Settings& settings, const Keys& keys);

}  // namespace shardwright::s3
