// Asking the server which objects there are.
#include <fmt/format.h>

#include <algorithm>
#include <shardwright/text.hpp>

#include "../http/url.hpp"
#include "client.hpp"

namespace shardwright::s3 {
namespace {

[[noreturn]] void refuse_reply(const Reply& reply, const std::string& cause) {
  throw Error(reply.failure, {.cause = cause, .works = "a server that speaks S3, with ListObjectsV2"});
}

std::int64_t size_in(const Reply& reply, const std::string& text) {
  if (text.empty() || !is_digits(text) || text.size() > 18) refuse_reply(reply, "the server gives an object no size");
  return std::stoll(text);
}

std::string etag_in(const Reply& reply, const std::string& text) {
  // It goes back in a header.
  if (std::ranges::any_of(text, [](unsigned char c) { return c < ' '; }))
    refuse_reply(reply, "the server gives an ETag with a control character");
  const std::string bare = http::bare_etag(text);
  // A weak one does not name the bytes, and If-Match never takes it.
  return bare.empty() || text.starts_with("W/") ? "" : '"' + bare + '"';
}

Listing listing_in(const Reply& reply, const pugi::xml_node& result, const std::string& prefix) {
  const bool is_encoded = std::string_view(result.child_value("EncodingType")) == "url";
  const auto key_in = [&](std::string text) {
    if (is_encoded) {
      std::ranges::replace(text, '+', ' ');
      text = http::unescape(text);
    }
    if (!text.starts_with(prefix)) refuse_reply(reply, "the server lists a key that was not asked for");
    return text;
  };
  Listing listing;
  for (const pugi::xml_node entry : result.children("Contents")) {
    listing.objects.push_back({.key = key_in(entry.child_value("Key")),
                               .size_bytes = size_in(reply, entry.child_value("Size")),
                               .etag = etag_in(reply, entry.child_value("ETag"))});
  }
  for (const pugi::xml_node entry : result.children("CommonPrefixes")) {
    for (const pugi::xml_node below : entry.children("Prefix")) listing.prefixes.push_back(key_in(below.child_value()));
  }
  return listing;
}

}  // namespace

Listing Pages::next(const Client& client) {
  // XML cannot hold every key, so they are asked for encoded.
  Request request{.place = {query_.bucket, ""},
                  .query = {{"list-type", "2"},
                            {"prefix", query_.prefix},
                            {"encoding-type", "url"},
                            {"max-keys", std::to_string(query_.page_keys)}},
                  .verb = "list"};
  if (query_.delimited) request.query["delimiter"] = "/";
  if (!token_.empty()) request.query["continuation-token"] = token_;
  // Half a listing must not pass for a whole one.
  if (query_.may_be_denied && token_.empty()) request.answers = {"AccessDenied"};
  const Reply reply = client.send(request);
  if (!reply.code.empty()) {
    are_done_ = true;
    return {.denied = true};
  }
  const pugi::xml_document document = reply.xml("ListBucketResult");
  const pugi::xml_node result = document.child("ListBucketResult");
  Listing listing = listing_in(reply, result, query_.prefix);
  const bool goes_on = result.child("IsTruncated").text().as_bool();
  const std::string token = result.child_value("NextContinuationToken");
  if (goes_on && (token.empty() || !tokens_seen_.insert(token).second))
    refuse_reply(reply, "the server says that the listing goes on, but leads to no new page");
  token_ = token;
  are_done_ = !goes_on;
  return listing;
}

Listing Client::list(const ListQuery& query) const {
  Pages pages(query);
  Listing all = pages.next(*this);
  while (!pages.are_done()) {
    Listing page = pages.next(*this);
    std::ranges::move(page.objects, std::back_inserter(all.objects));
    std::ranges::move(page.prefixes, std::back_inserter(all.prefixes));
  }
  return all;
}

std::optional<Object> Client::head(const Place& place, bool may_be_denied) const {
  Request request{.method = "HEAD", .place = place, .answers = {"NoSuchKey"}};
  if (may_be_denied) request.answers.emplace_back("AccessDenied");
  const Reply reply = send(request);
  if (reply.code == "AccessDenied") {
    // One that may be listed but not read is there, and reading it says what is missing.
    Listing first =
        Pages({.bucket = place.bucket, .prefix = place.key, .delimited = true, .page_keys = 1, .may_be_denied = true})
            .next(*this);
    if (!first.objects.empty() && first.objects.front().key == place.key) {
      first.objects.front().is_denied = true;
      return first.objects.front();
    }
  }
  if (!reply.code.empty()) return std::nullopt;
  return Object{.key = place.key,
                .size_bytes = size_in(reply, reply.header("content-length")),
                .etag = etag_in(reply, reply.header("etag")),
                .mark = {reply.header(name_header), reply.header(draft_header)}};
}

}  // namespace shardwright::s3
