#include "message.hpp"

#include <algorithm>
#include <shardwright/text.hpp>

#include "url.hpp"

namespace shardwright::http {
namespace {

constexpr std::size_t max_quoted_bytes = 240;
constexpr std::string_view hidden = "[hidden]";

void hide(std::string& text, const std::string& secret) {
  if (secret.empty()) return;
  for (std::size_t at = text.find(secret); at != std::string::npos; at = text.find(secret, at + hidden.size()))
    text.replace(at, secret.size(), hidden);
}

/// An address that we never saw may be signed too, or hold a password.
std::string without_query_and_user(std::string word) {
  if (const std::size_t mark = word.find('?'); word.find('=', mark) != std::string::npos) word.resize(mark);
  const std::size_t scheme = word.find("://");
  if (scheme == std::string::npos) return word;
  const std::size_t host = scheme + 3;
  if (const std::size_t at = word.rfind('@', word.find('/', host)); at != std::string::npos && at >= host)
    word.erase(host, at + 1 - host);
  return word;
}

}  // namespace

bool Reply::is_redirect() const {
  return (status == 301 || status == 302 || status == 303 || status == 307 || status == 308) &&
         !header("location").empty();
}

std::string Reply::header(std::string_view name) const {
  const auto found = std::ranges::find(headers, name, &Headers::value_type::first);
  return found == headers.end() ? "" : found->second;
}

std::string Reply::quote(std::string_view text) const {
  std::string plain(text);
  // A secret that is part of another must not break that one up.
  std::vector<std::string> longest_first = secrets;
  std::ranges::sort(longest_first, std::greater(), &std::string::size);
  for (const std::string& secret : longest_first) {
    for (const std::string& form : {secret, escape(secret), unescape(secret)}) hide(plain, form);
  }
  std::ranges::replace_if(
      plain, [](unsigned char c) { return c < ' ' || c > '~'; }, ' ');
  std::string line;
  for (const std::string& word : split(plain, ' ')) {
    if (word.empty()) continue;
    const bool is_credential = line.ends_with("Basic") || line.ends_with("Bearer");
    line += (line.empty() ? "" : " ") + (is_credential ? std::string(hidden) : without_query_and_user(word));
    if (line.size() > max_quoted_bytes) return line.substr(0, max_quoted_bytes) + "...";
  }
  return line;
}

std::string Reply::summary() const {
  const std::optional<Url> parsed = parse_url(url);
  return (parsed ? parsed->origin() : "the server") + " answered " + std::to_string(status);
}

}  // namespace shardwright::http
