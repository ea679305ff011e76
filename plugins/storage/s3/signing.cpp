#include "signing.hpp"

#include <fmt/chrono.h>
#include <fmt/format.h>
#include <openssl/hmac.h>
#include <openssl/sha.h>

#include <boost/algorithm/hex.hpp>
#include <boost/algorithm/string/trim_all.hpp>
#include <shardwright/text.hpp>

namespace shardwright::s3 {
namespace {

using Fields = std::map<std::string, std::string>;

const unsigned char* as_octets(std::string_view text) { return reinterpret_cast<const unsigned char*>(text.data()); }

template <class Hash>
std::string digest_by(const Hash& hash) {
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  if (hash(reinterpret_cast<unsigned char*>(digest.data())) == nullptr)
    throw Error("cannot sign a request", {.cause = "OpenSSL gives no SHA-256"});
  return digest;
}

std::string hmac_of(std::string_view key, std::string_view text) {
  return digest_by([&](unsigned char* out) {
    return HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()), as_octets(text), text.size(), out, nullptr);
  });
}

std::string canonical_query(const Fields& query) {
  Fields escaped;
  for (const auto& [name, value] : query) escaped[http::escape(name)] = http::escape(value);
  std::vector<std::string> pairs;
  for (const auto& [name, value] : escaped) pairs.push_back(name + '=' + value);
  return join(pairs, "&");
}

std::string authorization(const std::string& method, const http::Url& url, const Fields& headers,
                          const std::string& region, const Keys& keys) {
  std::vector<std::string> names;
  std::string lines;
  for (const auto& [name, value] : headers) {
    // The rest need no signature, and gateways rewrite some of them.
    if (name != "host" && !name.starts_with("x-amz-") && !name.starts_with("content-")) continue;
    names.push_back(name);
    lines += fmt::format("{}:{}\n", name, boost::trim_all_copy(value, std::locale::classic()));
  }
  const std::string canonical =
      join({method, url.path, url.query, lines, join(names, ";"), headers.at("x-amz-content-sha256")}, "\n");
  const std::string& time = headers.at("x-amz-date");
  const std::vector<std::string> scope{time.substr(0, time.find('T')), region, "s3", "aws4_request"};
  std::string key = "AWS4" + keys.secret;
  for (const std::string& part : scope) key = hmac_of(key, part);
  const std::string signature =
      hmac_of(key, join({"AWS4-HMAC-SHA256", time, join(scope, "/"), sha256_of(canonical)}, "\n"));
  return fmt::format("AWS4-HMAC-SHA256 Credential={}/{}, SignedHeaders={}, Signature={}", keys.id, join(scope, "/"),
                     join(names, ";"), boost::algorithm::hex_lower(signature));
}

}  // namespace

std::string sha256_of(std::string_view bytes) {
  return boost::algorithm::hex_lower(
      digest_by([&](unsigned char* out) { return SHA256(as_octets(bytes), bytes.size(), out); }));
}

http::Request signed_request(const Request& request, const std::string& body_hash, const Settings& settings,
                             const Keys& keys) {
  http::Url url = address_of(settings, request.place.bucket, request.place.key);
  url.query = canonical_query(request.query);
  http::Request sent{.method = request.method, .url = url.string(), .body = std::as_bytes(std::span(request.body))};
  Fields headers = request.headers;
  if (!keys.id.empty()) {
    headers["host"] = url.authority;
    headers["x-amz-content-sha256"] = body_hash;
    headers["x-amz-date"] = fmt::format("{:%Y%m%dT%H%M%SZ}", fmt::gmtime(std::time(nullptr)));
    sent.secrets = {keys.id, keys.secret};
    if (!keys.token.empty()) {
      headers["x-amz-security-token"] = keys.token;
      sent.secrets.push_back(keys.token);
    }
    sent.credentials.emplace_back("authorization", authorization(request.method, url, headers, settings.region, keys));
  }
  for (auto& [name, value] : headers)
    (name == "x-amz-security-token" ? sent.credentials : sent.headers).emplace_back(name, std::move(value));
  return sent;
}

}  // namespace shardwright::s3
