#include "checkpoint/one_job.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>

namespace shardwright {

void require_one_job(const Checkpoint& checkpoint) {
  const StoredFile* first = nullptr;
  for (const StoredFile& file : checkpoint.files) {
    if (!file.job) continue;
    if (first == nullptr) first = &file;
    if (file.job == first->job) continue;
    throw Error(fmt::format("{} holds the ranks of different jobs", checkpoint.folder.string()),
                {.cause = fmt::format("another job wrote {} than {}, from other weights or with other settings",
                                      file.name, first->name),
                 .works = "the files of one job, or write them all again"});
  }
}

}  // namespace shardwright
