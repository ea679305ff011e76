// What a volume keeps for writing: its drafts, and which files it has found to be written by us.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>

namespace shardwright::s3 {

class BucketDraft;

struct Outputs {
  std::mutex mutex;
  /// By their folders. Each enters itself, and leaves as it is destroyed.
  std::map<std::string, BucketDraft*> drafts;
  /// By key, the name in each object's mark; or nothing if the object is gone.
  std::map<std::string, std::optional<std::string>> marks;
};

}  // namespace shardwright::s3
