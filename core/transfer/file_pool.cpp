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

FilePool::FilePool(const Checkpoint& checkpoint, File::Mode mode)
    : mode_(mode), kept_(checkpoint.files.size()), room_(files_to_keep()) {
  for (const StoredFile& file : checkpoint.files) paths_.push_back(checkpoint.folder / file.name);
}

std::shared_ptr<const File> FilePool::open(std::size_t index) const {
  {
    const std::lock_guard lock(mutex_);
    if (!kept_[index] && room_ > 0) {
      kept_[index] = std::make_shared<const File>(paths_[index], mode_);
      --room_;
    }
    if (kept_[index]) return kept_[index];
  }
  return std::make_shared<const File>(paths_[index], mode_);
}

bool FilePool::keeps(std::size_t index) const {
  const std::lock_guard lock(mutex_);
  return kept_[index] != nullptr;
}

}  // namespace shardwright
