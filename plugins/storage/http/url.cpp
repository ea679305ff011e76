#include "url.hpp"

#include <arpa/inet.h>
#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <memory>
#include <shardwright/text.hpp>

namespace shardwright::http {
namespace {

using CurlText = std::unique_ptr<char, decltype(&curl_free)>;

std::string part_of(CURLU* url, CURLUPart part, unsigned flags = 0) {
  char* text = nullptr;
  return curl_url_get(url, part, &text, flags) == CURLUE_OK ? CurlText(text, curl_free).get() : "";
}

/// As IPv6, into which IPv4 is mapped.
using Address = std::array<unsigned char, 16>;

std::optional<Address> numeric_address(const std::string& text) {
  Address address{};
  if (inet_pton(AF_INET6, text.c_str(), address.data()) == 1) return address;
  if (inet_pton(AF_INET6, ("::ffff:" + text).c_str(), address.data()) == 1) return address;
  return std::nullopt;
}

bool is_in_network(const Address& address, const char* network, int bits) {
  const Address first = *numeric_address(network);
  for (int bit = 0; bit < bits; ++bit) {
    if (((address[bit / 8] ^ first[bit / 8]) & (0x80 >> (bit % 8))) != 0) return false;
  }
  return true;
}

}  // namespace

std::string Url::with_user() const { return user.empty() ? string() : string().insert(scheme.size() + 3, user + "@"); }

std::optional<Url> parse_url(const std::string& text, const std::string& base) {
  const std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> handle(curl_url(), curl_url_cleanup);
  CURLU* url = handle.get();
  if (!base.empty() && curl_url_set(url, CURLUPART_URL, base.c_str(), CURLU_PATH_AS_IS) != CURLUE_OK) return {};
  if (curl_url_set(url, CURLUPART_URL, text.c_str(), CURLU_PATH_AS_IS) != CURLUE_OK) return {};
  Url parsed{.scheme = part_of(url, CURLUPART_SCHEME),
             .host = lower(part_of(url, CURLUPART_HOST)),
             .path = part_of(url, CURLUPART_PATH),
             .query = part_of(url, CURLUPART_QUERY),
             .user = part_of(url, CURLUPART_USER)};
  if (parsed.scheme != "http" && parsed.scheme != "https") return {};
  const std::string port = part_of(url, CURLUPART_PORT, CURLU_NO_DEFAULT_PORT);
  parsed.authority = port.empty() ? parsed.host : parsed.host + ":" + port;
  if (const std::string password = part_of(url, CURLUPART_PASSWORD); !password.empty()) parsed.user += ":" + password;
  return parsed;
}

std::string escape(std::string_view text) {
  if (text.empty()) return {};
  const CurlText escaped(curl_easy_escape(nullptr, text.data(), static_cast<int>(text.size())), curl_free);
  if (!escaped) throw std::bad_alloc();
  return escaped.get();
}

std::string escape_path(std::string_view path) {
  std::vector<std::string> steps = split(path, '/');
  for (std::string& step : steps) step = escape(step);
  return join(steps, "/");
}

std::string unescape(std::string_view text) {
  if (text.empty()) return {};
  int size = 0;
  const CurlText plain(curl_easy_unescape(nullptr, text.data(), static_cast<int>(text.size()), &size), curl_free);
  if (!plain) throw std::bad_alloc();
  return {plain.get(), static_cast<std::size_t>(size)};
}

bool is_metadata_address(const std::string& host) {
  std::string bare = host.substr(0, host.find_first_of("%]"));
  if (bare.starts_with('[')) bare.erase(0, 1);
  if (bare.ends_with('.')) bare.pop_back();
  std::optional<Address> address = numeric_address(bare);
  // A proxy would resolve these out of our sight.
  if (!address) return bare == "metadata.google.internal" || bare == "metadata.goog" || bare == "instance-data";
  // NAT64 carries an IPv4 address in the last four bytes.
  if (is_in_network(*address, "64:ff9b::", 96)) std::copy_n(numeric_address("0.0.0.0")->begin(), 12, address->begin());
  constexpr std::pair<const char*, int> networks[] = {
      {"169.254.0.0", 112},     {"fe80::", 10},         {"fd00:ec2::", 32},   {"fd20:ce::254", 128},
      {"100.100.100.200", 128}, {"168.63.129.16", 128}, {"192.0.0.192", 128},
  };
  return std::ranges::any_of(networks, [&](const auto& one) { return is_in_network(*address, one.first, one.second); });
}

}  // namespace shardwright::http
