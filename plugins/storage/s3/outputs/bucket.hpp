// The requests by which an output is written. Each may be sent twice, since a reply can be lost.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "../client.hpp"

namespace shardwright::s3 {

inline constexpr std::int64_t max_parts = 10'000;

struct Upload {
  std::string key{};
  std::string id{};
  /// It was asked for more than once, so the server may have another, whose id never arrived.
  bool may_have_twin = false;
};

struct Part {
  std::int64_t size_bytes = 0;
  std::string etag{};
  /// In hexadecimal. Of a part that was only listed, it is the ETag, which encryption makes something else.
  std::string md5{};
};

/// They count from 0 here, and from 1 in requests.
using Parts = std::map<std::int64_t, Part>;

/// In hexadecimal.
std::string md5_of(std::string_view bytes);
/// The ETag that most servers give an object that is made of these.
std::string usual_etag(const Parts& parts);
/// A multiple of 1 MiB, and at least `least_bytes`, with which a file has few enough parts.
std::int64_t part_bytes_for(std::int64_t file_bytes, std::int64_t least_bytes);

/// Any thread may call it. A condition is left out where the server has none.
class Bucket {
 public:
  Bucket(std::shared_ptr<const Client> client, std::string name) : client_(std::move(client)), name_(std::move(name)) {}

  const Client& client() const { return *client_; }
  Place place(const std::string& key) const { return {name_, key}; }
  void for_each(std::size_t items, const std::function<void(std::size_t)>& work) const;

  /// Throws if the object is there and may not be read.
  std::optional<Object> head(const std::string& key) const;
  std::vector<Object> list(const std::string& prefix) const;
  /// Nothing if the object is gone, or has not that ETag any more.
  std::optional<std::string> read(const Object& object, std::int64_t offset_bytes, std::int64_t size_bytes) const;
  void put(const std::string& key, std::string_view body, const std::string& md5) const;
  /// Writes only over that ETag, or with an empty one only where nothing is.
  Reply put_over(const std::string& key, std::string_view body, const std::string& etag, bool may_be_denied) const;
  void remove(const std::string& key) const;
  /// Returns false if another object has taken its place, which then stays.
  bool remove_unchanged(const Object& object) const;
  void remove_all(const std::vector<Object>& objects) const;
  /// Within the server. Throws if the object has changed.
  void copy(const Object& object, const std::string& key) const;
  /// The same, into an upload that is left open.
  Parts copy_parts(const Object& object, const Upload& upload, std::int64_t part_bytes) const;

  Upload create_upload(const std::string& key, const Mark& mark) const;
  Part send_part(const Upload& upload, std::int64_t number, std::string_view bytes) const;
  /// None if the upload is gone: some servers do not tell that from one that is empty.
  Parts parts_of(const Upload& upload) const;
  /// Returns the code of a refusal that may only mean that an earlier attempt succeeded, or that another has written
  /// there; otherwise nothing. An upload that can never be completed is aborted.
  std::string complete(const Upload& upload, const Parts& parts, bool may_replace) const;
  void abort(const Upload& upload) const;
  /// None if these keys may not list them.
  std::vector<Upload> uploads_below(const std::string& prefix) const;

  Error upload_is_gone(const Upload& upload) const;

 private:
  Reply send_if(const Request& request, const std::string& header, const std::string& value) const;
  /// For a condition on the ETag that failed.
  bool is_unchanged(const Object& object) const;
  Reply send_copy(Request request, const Object& source) const;
  Part copy_part(const Object& object, const Upload& upload, std::int64_t number, std::int64_t part_bytes) const;

  std::shared_ptr<const Client> client_;
  std::string name_;
};

}  // namespace shardwright::s3
