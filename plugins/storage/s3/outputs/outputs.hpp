// What a volume keeps for writing: its drafts, and which files it has found to be written by us.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>

namespace shardwright::s3 {

class BucketDraft;

struct Outputs {
  /// Whether it lies in the target of a share, where other machines move files.
  bool is_shared(const std::string& key);

  std::mutex mutex;
  /// By their folders. Each enters itself, and leaves as it is destroyed.
  std::map<std::string, BucketDraft*> drafts;
  /// What the keys in those targets start with.
  std::set<std::string> shared_prefixes;
  /// By key, the name in each object's mark; or nothing if the object is gone.
  std::map<std::string, std::optional<std::string>> marks;
};

}  // namespace shardwright::s3
