#include "transfer/file_pool.hpp"

#include <sys/resource.h>

namespace shardwright {
namespace {

/// A job has two pools, and must leave descriptors for its threads and for the program that embeds it.
std::size_t files_to_keep() {
  rlimit limit{};
  return getrlimit(RLIMIT_NOFILE, &limit) == 0 ? std::min<rlim_t>(limit.rlim_cur / 4, 4096) : 0;
}

}  // namespace

template <class Handle>
FilePool<Handle>::FilePool(const Checkpoint& checkpoint, Open opener)
    : open_(opener), kept_(checkpoint.files.size()), room_(files_to_keep()) {
  for (const StoredFile& file : checkpoint.files) paths_.push_back(checkpoint.folder / file.name);
}

template <class Handle>
std::shared_ptr<Handle> FilePool<Handle>::open(std::size_t index) const {
  {
    const std::lock_guard lock(mutex_);
    if (!kept_[index] && room_ > 0) {
      kept_[index] = open_(paths_[index]);
      --room_;
    }
    if (kept_[index]) return kept_[index];
  }
  return open_(paths_[index]);
}

template <class Handle>
bool FilePool<Handle>::keeps(std::size_t index) const {
  const std::lock_guard lock(mutex_);
  return kept_[index] != nullptr;
}

template class FilePool<ReadableFile>;
template class FilePool<WritableFile>;

}  // namespace shardwright
