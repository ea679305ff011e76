// The objects at an output's place, by their names below it. Nothing here is cached.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "bucket.hpp"
#include "uploader.hpp"

namespace shardwright::s3 {

class Target {
 public:
  /// Each name's ETag. An object that has the output's own key has the empty name.
  using Files = std::map<std::string, std::string>;

  /// `is_object` if an object has that very key.
  Target(Bucket bucket, std::string key, bool is_object);

  std::string string() const { return bucket_.place(key_).string(); }
  const std::string& prefix() const { return prefix_; }
  std::string key_of(const std::string& name) const { return name.empty() ? key_ : prefix_ + name; }

  /// Only what the volume shows, since the host has judged nothing else.
  Files files() const;
  /// Removes those that still have their ETags, and returns whether all had. Those of `last_names` go first.
  bool remove(const Files& files, const std::vector<std::string>& last_names) const;
  /// Completes the file's upload, or for a staged one `copy`. Returns false if another has written there.
  bool add(const UploadedFile& file, const Upload& copy, const std::string& draft, bool may_replace) const;
  /// Whether the object is one that this draft has made.
  bool has_from(const std::string& draft, const std::string& key, std::int64_t size_bytes) const;
  /// Nothing if there is no object of its name.
  std::optional<bool> has_bytes_of(const UploadedFile& file, const std::string& draft) const;

  /// Copies the files that still have their ETags into a subfolder, and then removes them.
  void move_into(const std::string& subfolder, const Files& files, const std::vector<std::string>& last_names) const;
  void remove_subfolder(const std::string& subfolder) const;

 private:
  Bucket bucket_;
  std::string key_;
  std::string prefix_;
  bool is_object_;
};

/// Where a file comes among `last_names`, counting from 1; or 0.
std::size_t turn_of(const std::string& name, const std::vector<std::string>& last_names);

}  // namespace shardwright::s3
