#include "watcher.hpp"

#include <fmt/format.h>

namespace shardwright::s3 {
namespace {

/// A longer pause ends a row of questions, as does any other request.
constexpr std::chrono::milliseconds longest_pause_in_row{500};

FileIdentity identity_from(const std::optional<Object>& object) {
  if (!object) return {};
  const std::string etag = http::bare_etag(object->etag);
  return {.version = fmt::format("{} {}", etag, object->size_bytes), .contents = etag};
}

}  // namespace

Watcher::Watcher(std::shared_ptr<const Client> client, Listings& listings)
    : client_(std::move(client)), listings_(listings) {}

FileIdentity Watcher::identity(const std::string& path) {
  const std::optional<Entry> entry = listings_.find(path);
  if (entry && entry->is_folder) return {};
  const std::string key = entry ? entry->object.key : path;
  const std::lock_guard lock(mutex_);
  if (!watched_.insert(key).second) return identity_from(afresh(key));
  return entry ? identity_from(entry->object) : FileIdentity();
}

std::optional<Object> Watcher::afresh(const std::string& key) {
  const bool is_in_row =
      client_->requests() == requests_then_ && std::chrono::steady_clock::now() - answered_at_ < longest_pause_in_row;
  if (!is_in_row || (row_ && !row_->contains(key))) row_.reset();
  if (is_in_row && !row_ && key != last_key_) {
    row_ = look_up_all();
    row_->erase(last_key_);
  }
  const Objects::node_type known = row_ ? row_->extract(key) : Objects::node_type();
  std::optional<Object> object = known ? known.mapped() : client_->head({listings_.bucket(), key});
  last_key_ = key;
  requests_then_ = client_->requests();
  answered_at_ = std::chrono::steady_clock::now();
  return object;
}

Watcher::Objects Watcher::look_up_all() const {
  std::map<std::string, std::vector<std::string>> by_folder;
  Objects objects;
  for (const std::string& key : watched_) {
    by_folder[prefix_above(key)].push_back(key);
    objects[key] = std::nullopt;
  }
  // Each writes to entries of its own.
  std::vector<std::function<void()>> lookups;
  for (const auto& folder : by_folder) {
    const std::string& prefix = folder.first;
    if (folder.second.size() > 1 && listings_.is_listed(prefix)) {
      lookups.emplace_back([&] {
        const Listing listing = client_->list({.bucket = listings_.bucket(), .prefix = prefix, .delimited = true});
        for (const Object& object : listing.objects) {
          if (objects.contains(object.key) && prefix_above(object.key) == prefix) objects.at(object.key) = object;
        }
      });
      continue;
    }
    for (const std::string& key : folder.second)
      lookups.emplace_back([&] { objects.at(key) = client_->head({listings_.bucket(), key}); });
  }
  client_->http()->pool().for_each(lookups.size(), [&](std::size_t item) { lookups[item](); });
  return objects;
}

}  // namespace shardwright::s3
