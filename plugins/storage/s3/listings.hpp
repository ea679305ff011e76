// A bucket's keys as files and folders. Each folder is listed once, so a job sees one state of it.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "client.hpp"

namespace shardwright::s3 {

/// A file, or a folder, whose key is then the prefix of what it holds.
struct Entry {
  bool is_folder = false;
  Object object{};
};

/// What lies within `root` is listed as it is needed. What lies around it may be huge, or closed to these keys, so
/// there names are asked for singly, and what may not be seen is absent. Any thread may call it.
class Listings {
 public:
  Listings(std::shared_ptr<const Client> client, Place root);

  const std::string& bucket() const { return root_.bucket; }
  /// `path` is below the bucket, with no closing slash.
  std::optional<Entry> find(const std::string& path);
  /// `folder` is what find() gave for `path`.
  std::map<std::string, Entry> entries(const std::string& path, const Entry& folder);
  /// Whether all its pages were fetched.
  bool is_listed(const std::string& prefix);
  void forget();

 private:
  struct Folder;

  std::optional<Entry> find_root();
  std::optional<Entry> find_in(const std::string& prefix, const std::string& name, bool is_within_root);
  std::optional<Entry> probe(const std::string& key) const;
  std::shared_ptr<Folder> folder_at(const std::string& prefix, bool is_within_root);
  void list_siblings_ahead(const std::string& prefix);

  std::shared_ptr<const Client> client_;
  Place root_;
  /// Held while the root is looked for.
  std::mutex root_mutex_;
  bool knows_root_ = false;
  std::optional<Entry> root_entry_;
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Folder>> folders_;
};

/// Of `run/a.bin` or `run/step/`, it is `run/`.
std::string prefix_above(const std::string& key);

}  // namespace shardwright::s3
