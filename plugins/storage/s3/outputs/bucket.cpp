#include "bucket.hpp"

#include <fmt/format.h>
#include <openssl/evp.h>

#include <array>
#include <boost/algorithm/hex.hpp>
#include <set>
#include <shardwright/checked.hpp>
#include <shardwright/text.hpp>
#include <sstream>

#include "../../http/client.hpp"
#include "../../http/url.hpp"

namespace shardwright::s3 {
namespace {

/// One request must not keep the server busy for longer than the time-out.
constexpr std::int64_t copied_part_bytes = 64 << 20;

std::string base64_of_md5(const std::string& hex) {
  const std::string digest = boost::algorithm::unhex(hex);
  std::array<unsigned char, 32> text{};
  const int size = EVP_EncodeBlock(text.data(), reinterpret_cast<const unsigned char*>(digest.data()),
                                   static_cast<int>(digest.size()));
  return {text.begin(), text.begin() + size};
}

/// The server holds the body to its MD5, which is signed. A second hash would double the work.
Request sending(Place place, std::string_view body, const std::string& md5) {
  return {.method = "PUT",
          .place = std::move(place),
          .headers = {{"content-md5", base64_of_md5(md5)}, {"x-amz-content-sha256", "UNSIGNED-PAYLOAD"}},
          .body = body,
          .verb = "write"};
}

Request removing(Place place) {
  return {.method = "DELETE", .place = std::move(place), .answers = {"NoSuchKey"}, .verb = "delete"};
}

Error lacking(const Reply& reply, std::string_view what) {
  return Error(reply.failure, {.cause = fmt::format("the server's reply has no {}", what)});
}

std::string required_text(const Reply& reply, const char* root, const char* child) {
  std::string text = reply.xml(root).child(root).child_value(child);
  if (text.empty()) throw lacking(reply, child);
  return text;
}

/// `markers` pairs each parameter that asks for the next page with the element that gives its value.
void for_each_page(const Client& client, Request request, const char* root,
                   const std::map<std::string, std::string>& markers,
                   const std::function<void(const pugi::xml_node&)>& take) {
  std::set<std::map<std::string, std::string>> asked;
  while (true) {
    asked.insert(request.query);
    const Reply reply = client.send(request);
    if (!reply.code.empty()) return;
    const pugi::xml_document document = reply.xml(root);
    const pugi::xml_node page = document.child(root);
    take(page);
    if (!page.child("IsTruncated").text().as_bool()) return;
    for (const auto& [parameter, element] : markers) {
      if (std::string value = page.child_value(element.c_str()); !value.empty())
        request.query[parameter] = std::move(value);
    }
    if (asked.contains(request.query)) throw lacking(reply, "way to its next page");
  }
}

std::string completion_of(const Parts& parts) {
  pugi::xml_document document;
  pugi::xml_node root = document.append_child("CompleteMultipartUpload");
  root.append_attribute("xmlns") = "http://s3.amazonaws.com/doc/2006-03-01/";
  for (const auto& [number, part] : parts) {
    pugi::xml_node node = root.append_child("Part");
    node.append_child("PartNumber").text() = static_cast<int>(number + 1);
    node.append_child("ETag").text() = part.etag.c_str();
  }
  std::ostringstream text;
  document.save(text, "", pugi::format_raw);
  return text.str();
}

}  // namespace

std::string md5_of(std::string_view bytes) {
  std::array<unsigned char, 16> digest{};
  if (EVP_Digest(bytes.data(), bytes.size(), digest.data(), nullptr, EVP_md5(), nullptr) != 1)
    throw Error("cannot write to S3", {.cause = "OpenSSL is set up without MD5, by which S3 checks an upload"});
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

std::string usual_etag(const Parts& parts) {
  std::string digests;
  for (const auto& entry : parts) {
    const std::string& md5 = entry.second.md5;
    if (md5.size() != 32 || md5.find_first_not_of("0123456789abcdef") != std::string::npos) return {};
    digests += boost::algorithm::unhex(md5);
  }
  return fmt::format("\"{}-{}\"", md5_of(digests), parts.size());
}

std::int64_t part_bytes_for(std::int64_t file_bytes, std::int64_t least_bytes) {
  return std::max(least_bytes, ceil_divide(file_bytes, max_parts << 20) << 20);
}

void Bucket::for_each(std::size_t items, const std::function<void(std::size_t)>& work) const {
  client_->http()->pool().for_each(items, work);
}

Reply Bucket::send_if(const Request& request, const std::string& header, const std::string& value) const {
  Request conditional = request;
  conditional.headers[header] = value;
  conditional.answers.insert(conditional.answers.end(), {"PreconditionFailed", "NotImplemented"});
  Reply reply = client_->send(conditional);
  return reply.code == "NotImplemented" ? client_->send(request) : reply;
}

std::optional<Object> Bucket::head(const std::string& key) const {
  // Keys that may list only some prefixes get a refusal for an object that is not there.
  const std::optional<Object> object = client_->head(place(key), true);
  return object && object->is_denied ? client_->head(place(key)) : object;
}

std::vector<Object> Bucket::list(const std::string& prefix) const {
  return client_->list({.bucket = name_, .prefix = prefix}).objects;
}

std::optional<std::string> Bucket::read(const Object& object, std::int64_t offset_bytes,
                                        std::int64_t size_bytes) const {
  std::string bytes(size_bytes, '\0');
  try {
    http::read_once(client_->http(), client_->pinned(name_, object, true),
                    {offset_bytes, std::as_writable_bytes(std::span(bytes))});
  } catch (const std::filesystem::filesystem_error&) {
    return std::nullopt;
  }
  return bytes;
}

void Bucket::put(const std::string& key, std::string_view body, const std::string& md5) const {
  client_->send(sending(place(key), body, md5));
}

Reply Bucket::put_over(const std::string& key, std::string_view body, const std::string& etag,
                       bool may_be_denied) const {
  Request request = sending(place(key), body, md5_of(body));
  request.answers = {"NoSuchKey"};
  if (may_be_denied) request.answers.emplace_back("AccessDenied");
  return etag.empty() ? send_if(request, "if-none-match", "*") : send_if(request, "if-match", etag);
}

void Bucket::remove(const std::string& key) const { client_->send(removing(place(key))); }

bool Bucket::is_unchanged(const Object& object) const {
  const auto now = head(object.key);
  return now && now->etag == object.etag;
}

bool Bucket::remove_unchanged(const Object& object) const {
  if (send_if(removing(place(object.key)), "if-match", object.etag).code != "PreconditionFailed") return true;
  // It may be gone. And some servers compare another ETag than the one that they show.
  const auto now = head(object.key);
  if (now && now->etag != object.etag) return false;
  if (now) remove(object.key);
  return true;
}

void Bucket::remove_all(const std::vector<Object>& objects) const {
  for_each(objects.size(), [&](std::size_t item) { remove(objects[item].key); });
}

Reply Bucket::send_copy(Request request, const Object& source) const {
  request.method = "PUT";
  request.verb = "write";
  request.headers["x-amz-copy-source"] = http::escape_path(fmt::format("/{}/{}", name_, source.key));
  if (source.etag.empty()) return client_->send(request);
  Reply reply = send_if(request, "x-amz-copy-source-if-match", source.etag);
  if (reply.code != "PreconditionFailed") return reply;
  // SeaweedFS fails this condition for any object that was uploaded in parts.
  if (is_unchanged(source)) return client_->send(request);
  throw Error(place(source.key).string() + " changed while it was being copied");
}

Part Bucket::copy_part(const Object& object, const Upload& upload, std::int64_t number, std::int64_t part_bytes) const {
  const std::int64_t first = number * part_bytes;
  const std::int64_t size_bytes = std::min(part_bytes, object.size_bytes - first);
  if (size_bytes == 0) return send_part(upload, number, "");
  Request request{.place = place(upload.key),
                  .query = {{"partNumber", std::to_string(number + 1)}, {"uploadId", upload.id}},
                  .answers = {"NoSuchUpload", "NoSuchKey", "NotImplemented"}};
  // AWS takes no range of a small object.
  if (size_bytes < object.size_bytes)
    request.headers["x-amz-copy-source-range"] = fmt::format("bytes={}-{}", first, first + size_bytes - 1);
  const Reply reply = send_copy(request, object);
  if (reply.code.empty()) return {size_bytes, required_text(reply, "CopyPartResult", "ETag")};
  const auto bytes = reply.code == "NotImplemented" ? read(object, first, size_bytes) : std::nullopt;
  if (!bytes) throw upload_is_gone(upload);
  return send_part(upload, number, *bytes);
}

Parts Bucket::copy_parts(const Object& object, const Upload& upload, std::int64_t part_bytes) const {
  Parts parts{{0, {}}};
  for (std::int64_t number = 1; number * part_bytes < object.size_bytes; ++number) parts[number] = {};
  for_each(parts.size(), [&](std::size_t item) {
    const auto number = static_cast<std::int64_t>(item);
    parts.at(number) = copy_part(object, upload, number, part_bytes);
  });
  return parts;
}

void Bucket::copy(const Object& object, const std::string& key) const {
  if (object.size_bytes <= copied_part_bytes) return static_cast<void>(send_copy({.place = place(key)}, object));
  const Upload upload = create_upload(key, object.mark);
  try {
    complete(upload, copy_parts(object, upload, part_bytes_for(object.size_bytes, copied_part_bytes)), true);
    if (!head(key)) throw upload_is_gone(upload);
  } catch (const Error&) {
    abort(upload);
    throw;
  }
}

Upload Bucket::create_upload(const std::string& key, const Mark& mark) const {
  Request request{.method = "POST", .place = place(key), .query = {{"uploads", ""}}, .verb = "write"};
  if (!mark.name.empty()) request.headers = {{name_header, mark.name}, {draft_header, mark.draft}};
  const Reply reply = client_->send(request);
  return {key, required_text(reply, "InitiateMultipartUploadResult", "UploadId"), reply.retried};
}

Part Bucket::send_part(const Upload& upload, std::int64_t number, std::string_view bytes) const {
  const std::string md5 = md5_of(bytes);
  Request request = sending(place(upload.key), bytes, md5);
  request.query = {{"partNumber", std::to_string(number + 1)}, {"uploadId", upload.id}};
  request.answers = {"NoSuchUpload"};
  const Reply reply = client_->send(request);
  if (!reply.code.empty()) throw upload_is_gone(upload);
  if (reply.header("etag").empty()) throw lacking(reply, "ETag");
  return {std::ssize(bytes), reply.header("etag"), md5};
}

Parts Bucket::parts_of(const Upload& upload) const {
  Parts parts;
  const Request request{
      .place = place(upload.key), .query = {{"uploadId", upload.id}}, .answers = {"NoSuchUpload"}, .verb = "write"};
  for_each_page(*client_, request, "ListPartsResult", {{"part-number-marker", "NextPartNumberMarker"}},
                [&](const pugi::xml_node& page) {
                  for (const pugi::xml_node& node : page.children("Part")) {
                    const std::string etag = node.child_value("ETag");
                    parts[node.child("PartNumber").text().as_int() - 1] = {node.child("Size").text().as_llong(), etag,
                                                                           http::bare_etag(etag)};
                  }
                });
  return parts;
}

std::string Bucket::complete(const Upload& upload, const Parts& parts, bool may_replace) const {
  const std::string body = completion_of(parts);
  const Request request{.method = "POST",
                        .place = place(upload.key),
                        .query = {{"uploadId", upload.id}},
                        .headers = {{"content-type", "application/xml"}},
                        .body = body,
                        .answers = {"NoSuchUpload", "NoSuchKey", "InvalidPart", "ConditionalRequestConflict"},
                        .verb = "publish"};
  const Reply reply = may_replace ? client_->send(request) : send_if(request, "if-none-match", "*");
  // The status comes before the work is done, so only the body shows that it was.
  if (reply.code.empty()) reply.xml("CompleteMultipartUploadResult");
  if (reply.code == "ConditionalRequestConflict") abort(upload);
  return reply.code;
}

void Bucket::abort(const Upload& upload) const {
  client_->send({.method = "DELETE",
                 .place = place(upload.key),
                 .query = {{"uploadId", upload.id}},
                 .answers = {"NoSuchUpload", "NoSuchKey"},
                 .verb = "abort an upload of"});
}

std::vector<Upload> Bucket::uploads_below(const std::string& prefix) const {
  std::vector<Upload> uploads;
  const Request request{.place = place(""),
                        .query = {{"uploads", ""}, {"prefix", prefix}},
                        .answers = {"AccessDenied", "NotImplemented"},
                        .verb = "list the uploads in"};
  for_each_page(*client_, request, "ListMultipartUploadsResult",
                {{"key-marker", "NextKeyMarker"}, {"upload-id-marker", "NextUploadIdMarker"}},
                [&](const pugi::xml_node& page) {
                  for (const pugi::xml_node& node : page.children("Upload")) {
                    Upload upload{node.child_value("Key"), node.child_value("UploadId")};
                    if (upload.key.starts_with(prefix)) uploads.push_back(std::move(upload));
                  }
                });
  return uploads;
}

Error Bucket::upload_is_gone(const Upload& upload) const {
  return Error("cannot write " + place(upload.key).string(),
               {.cause = "its upload is gone: another job has written to this output, or a lifecycle rule removed it",
                .works = "the same command again, once no other job is writing there"});
}

}  // namespace shardwright::s3
