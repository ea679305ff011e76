// AWS Signature Version 4. libcurl has its own, but that of 7.88 neither sorts a query nor hashes the payload for S3.
#pragma once

#include <string>
#include <string_view>

#include "../http/message.hpp"
#include "client.hpp"
#include "keys.hpp"
#include "settings.hpp"

namespace shardwright::s3 {

/// In hexadecimal.
std::string sha256_of(std::string_view bytes);

/// `request` as it goes out now. With no keys it is not signed.
http::Request signed_request(const Request& request, const std::string& body_hash, const Settings& settings,
                             const Keys& keys);

}  // namespace shardwright::s3
