// Parts of tensors that have been computed, and are waiting to be read. Any thread may use it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

namespace shardwright {

class PartCache {
 public:
  /// A tensor, and the number of its part.
  using Key = std::pair<const void*, std::int64_t>;
  using Bytes = std::shared_ptr<std::byte[]>;

  /// Null if the part is not here. It is forgotten once `read_bytes` have added up to its size.
  Bytes take(const Key& key, std::int64_t read_bytes);
  bool has(const Key& key);
  /// If there is no room, the parts that have waited longest go.
  void put(const Key& key, Bytes bytes, std::int64_t size_bytes, std::int64_t read_bytes);

 private:
  struct Part {
    Key key;
    Bytes bytes;
    std::int64_t size_bytes;
    std::int64_t unread_bytes;
  };

  void forget(std::list<Part>::iterator part);

  std::mutex mutex_;
  /// The last used comes last.
  std::list<Part> parts_;
  std::map<Key, std::list<Part>::iterator> places_;
  std::int64_t held_bytes_ = 0;
};

}  // namespace shardwright
