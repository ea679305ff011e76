#include "leftovers.hpp"

#include <algorithm>
#include <shardwright/finder.hpp>

namespace shardwright::s3 {
namespace {

/// By their hidden folders. Those of outputs that lie further down are not among them.
std::map<std::string, Record> other_shares(const Bucket& bucket, const Record& own) {
  std::vector<std::string> roots =
      bucket.client().list({.bucket = bucket.place("").bucket, .prefix = own.prefix + '.', .delimited = true}).prefixes;
  std::erase_if(roots, [](const std::string& root) { return !root.ends_with(".partial/"); });
  std::vector<std::optional<Record>> records(roots.size());
  bucket.for_each(roots.size(), [&](std::size_t item) { records[item] = Record::read(bucket, roots[item]); });
  std::map<std::string, Record> shares;
  for (std::size_t r = 0; r < roots.size(); ++r) {
    const std::optional<Record>& other = records[r];
    if (other && other->prefix == own.prefix && !other->share.empty() && other->run != own.run)
      shares[roots[r]] = *other;
  }
  return shares;
}

void abort_all(const Bucket& bucket, const std::map<std::string, std::string>& keys_by_id) {
  std::vector<Upload> uploads;
  for (const auto& [id, key] : keys_by_id) uploads.push_back({key, id});
  bucket.for_each(uploads.size(), [&](std::size_t item) { bucket.abort(uploads[item]); });
}

/// Those that were created by a run which was killed, or whose reply was lost, before it could record them.
std::vector<Upload> unrecorded_uploads(const Bucket& bucket, const Record& record) {
  std::vector<Upload> uploads = bucket.uploads_below(record.prefix);
  std::erase_if(uploads, [&](const Upload& upload) {
    const std::string name = upload.key.substr(record.prefix.size());
    const bool is_replaced = record.share.empty() && !record.publishers.empty() && name.starts_with(aside_prefix);
    return record.uploads.contains(upload.id) || !(record.names.contains(name) || is_replaced);
  });
  return uploads;
}

}  // namespace

bool abort_uploads(const Bucket& bucket, const Record& record, const std::set<std::string>& kept) {
  std::map<std::string, std::string> doomed = record.uploads;
  const std::vector<Upload> strays = unrecorded_uploads(bucket, record);
  // They are looked for after the uploads, since a share records a name before it creates that upload.
  const auto shares =
      strays.empty() || record.share.empty() ? std::map<std::string, Record>() : other_shares(bucket, record);
  bool has_all = true;
  for (const Upload& upload : strays) {
    const std::string name = upload.key.substr(record.prefix.size());
    if (std::ranges::any_of(shares, [&](const auto& share) { return share.second.names.contains(name); })) {
      has_all = false;
    } else {
      doomed[upload.id] = upload.key;
    }
  }
  for (const std::string& id : kept) doomed.erase(id);
  abort_all(bucket, doomed);
  return has_all;
}

void remove_below(const Bucket& bucket, const std::string& prefix, const std::vector<std::string>& kept) {
  std::vector<Object> objects = bucket.list(prefix);
  std::erase_if(objects, [&](const Object& object) {
    return std::ranges::any_of(kept, [&](const std::string& start) { return object.key.starts_with(start); });
  });
  bucket.remove_all(objects);
}

void clear_shares(const Bucket& bucket, const Record& whole) {
  for (auto& [root, record] : other_shares(bucket, whole)) {
    record.share.clear();
    abort_uploads(bucket, record);
    remove_below(bucket, root);
  }
}

}  // namespace shardwright::s3
