// The identities of objects. The host asks for each as a job begins, and again at its end to see whether it changed.
#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <shardwright/storage.hpp>
#include <string>

#include "listings.hpp"

namespace shardwright::s3 {

/// The first answer about an object is the listed one, to which its reads are pinned. Each later one is the server's.
/// When objects are asked about in a row, all are looked up together. Any thread may call it.
class Watcher {
 public:
  Watcher(std::shared_ptr<const Client> client, Listings& listings);

  FileIdentity identity(const std::string& path);

 private:
  using Objects = std::map<std::string, std::optional<Object>>;

  std::optional<Object> afresh(const std::string& key);
  Objects look_up_all() const;

  std::shared_ptr<const Client> client_;
  Listings& listings_;
  std::mutex mutex_;
  std::set<std::string> watched_;
  /// What the row of questions that is under way has looked up, and not yet been given.
  std::optional<Objects> row_;
  std::string last_key_;
  std::int64_t requests_then_ = -1;
  std::chrono::steady_clock::time_point answered_at_;
};

}  // namespace shardwright::s3
