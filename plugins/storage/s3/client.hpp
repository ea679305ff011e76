// Signed requests to S3, or to a server that speaks its protocol, with retries and errors that say what to do.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <pugixml.hpp>
#include <set>
#include <shardwright/error.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "../http/reader.hpp"

namespace shardwright::s3 {

/// An object, or with an empty key the bucket.
struct Place {
  std::string bucket{};
  std::string key{};

  /// From a volume's path: `/bucket/run/a.bin`.
  static Place of(const std::filesystem::path& path);
  /// What the keys below it start with: `run/`, or nothing for the bucket.
  std::string prefix() const { return key.empty() ? key : key + '/'; }
  /// `s3://bucket/run/a.bin`
  std::string string() const;
};

/// Nothing in it is URL-encoded.
struct Request {
  std::string method = "GET";
  Place place{};
  /// A parameter with no value, such as `uploads`, has an empty one.
  std::map<std::string, std::string> query{};
  /// Names are in lower case.
  std::map<std::string, std::string> headers{};
  /// Borrowed. It is signed by its SHA-256, unless the headers have an `x-amz-content-sha256`.
  std::string_view body{};
  /// Error codes, such as `NoSuchUpload`, that are returned and not thrown. A refusal with no body, as for HEAD, has
  /// the code `NoSuchKey` (404), `AccessDenied` (403), `PreconditionFailed` (412) or `NotImplemented` (501).
  std::vector<std::string> answers{};
  /// For errors: "cannot VERB s3://...".
  std::string verb = "read";
};

struct Reply {
  /// One of the request's `answers`, or empty if it succeeded.
  std::string code{};
  /// Names are in lower case.
  std::map<std::string, std::string> headers{};
  std::string body{};
  /// An earlier attempt failed, though the server may have acted on it.
  bool retried = false;
  /// The first line of an error about it: "cannot read s3://bucket/key".
  std::string failure{};

  /// Empty if there is none.
  std::string header(const std::string& name) const;
  /// Throws unless the body is XML whose root has this name.
  pugi::xml_document xml(const char* root) const;
};

inline constexpr const char* name_header = "x-amz-meta-shardwright";
inline constexpr const char* draft_header = "x-amz-meta-shardwright-draft";

/// The metadata of a published file.
struct Mark {
  /// A checksum of its name below the output, so that a file which was moved does not pass.
  std::string name{};
  std::string draft{};
};

struct Object {
  std::string key{};
  std::int64_t size_bytes = 0;
  /// In quotes, as If-Match takes it.
  std::string etag{};
  /// Only head() gives these two. An object that is denied may be listed, but not read.
  Mark mark{};
  bool is_denied = false;
};

struct ListQuery {
  std::string bucket{};
  std::string prefix{};
  /// Keys with a further slash are then gathered into `prefixes`.
  bool delimited = false;
  int page_keys = 1000;
  /// Whether a lack of rights is an answer, and not an error.
  bool may_be_denied = false;
};

struct Listing {
  std::vector<Object> objects{};
  /// Each is whole, and ends in a slash.
  std::vector<std::string> prefixes{};
  bool denied = false;
};

/// Any thread may call it. A call waits on the caller's thread, where current_work() can stop it.
class Client {
 public:
  /// Takes its settings from the environment and the AWS files.
  Client();
  ~Client();

  /// An error in the body of a 200 counts as one. Passing failures are retried; the rest are thrown as Error.
  Reply send(const Request& request) const;

  /// All pages. Nothing is cached.
  Listing list(const ListQuery& query) const;
  /// Nothing if there is no such object, or if `may_be_denied` and these keys cannot learn of it.
  std::optional<Object> head(const Place& place, bool may_be_denied = false) const;
  /// For an http::Reader. Each read requires the object's ETag.
  http::RemoteFile pinned(const std::string& bucket, const Object& object, bool may_vanish) const;

  const std::shared_ptr<const http::Client>& http() const;
  /// How many requests it has made.
  std::int64_t requests() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// A listing, page by page.
class Pages {
 public:
  explicit Pages(ListQuery query) : query_(std::move(query)) {}

  bool are_done() const { return are_done_; }
  Listing next(const Client& client);
  /// For the pages still to come.
  void resize(int page_keys) { query_.page_keys = page_keys; }

 private:
  ListQuery query_;
  std::string token_;
  std::set<std::string> tokens_seen_;
  bool are_done_ = false;
};

}  // namespace shardwright::s3
