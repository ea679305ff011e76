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

std::vector<Upload> uploads_below_each(const Bucket& bucket, const std::set<std::string>& prefixes) {
  const std::vector<std::string> all(prefixes.begin(), prefixes.end());
  std::vector<std::vector<Upload>> found(all.size());
  bucket.for_each(all.size(), [&](std::size_t item) { found[item] = bucket.uploads_below(all[item]); });
  std::vector<Upload> uploads;
  for (const std::vector<Upload>& some : found) uploads.insert(uploads.end(), some.begin(), some.end());
  return uploads;
}

/// Those that were created by a run which was killed, or whose reply was lost, before it could record them.
std::vector<Upload> unrecorded_uploads(const Bucket& bucket, const Record& record, Search search) {
  std::set<std::string> folders{record.prefix};
  for (const std::string& key : record.keys) {
    if (!key.starts_with(record.prefix)) folders.insert(key.substr(0, key.rfind('/') + 1));
  }
  std::vector<Upload> uploads = uploads_below_each(bucket, folders);
  if (uploads.empty() && search == Search::also_by_key) uploads = uploads_below_each(bucket, record.keys);
  const std::string aside = record.prefix + std::string(aside_prefix);
  std::erase_if(uploads, [&](const Upload& upload) {
    const bool is_replaced = record.share.empty() && !record.publishers.empty() && upload.key.starts_with(aside);
    return record.uploads.contains(upload.id) || !(record.keys.contains(upload.key) || is_replaced);
  });
  return uploads;
}

}  // namespace

bool abort_uploads(const Bucket& bucket, const Record& record, Search search,
                   const std::map<std::string, std::string>& kept) {
  std::map<std::string, std::string> doomed = record.uploads;
  std::set<std::string> kept_keys;
  for (const auto& [id, key] : kept) {
    doomed.erase(id);
    kept_keys.insert(key);
  }
  std::vector<Upload> strays = unrecorded_uploads(bucket, record, search);
  // A server may list an upload under another id than the one that it gave.
  std::erase_if(strays, [&](const Upload& upload) { return kept_keys.contains(upload.key); });
  // They are looked for after the uploads, since a share records a key before it creates that upload.
  const auto shares =
      strays.empty() || record.share.empty() ? std::map<std::string, Record>() : other_shares(bucket, record);
  bool has_all = true;
  for (const Upload& upload : strays) {
    if (std::ranges::any_of(shares, [&](const auto& share) { return share.second.keys.contains(upload.key); })) {
      has_all = false;
    } else {
      doomed[upload.id] = upload.key;
    }
  }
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
    abort_uploads(bucket, record, Search::also_by_key);
    remove_below(bucket, root);
  }
}

}  // namespace shardwright::s3
