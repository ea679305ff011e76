// From a place to a checkpoint, by whichever format knows it.
#include <fmt/format.h>

#include <shardwright/adapter_format.hpp>
#include <shardwright/error.hpp>
#include <shardwright/finder.hpp>
#include <shardwright/model_library.hpp>
#include <shardwright/stage_plan.hpp>

#include "checkpoint/format_checks.hpp"
#include "registry/blame.hpp"

namespace shardwright {
namespace {

/// Rank files that were copied together by hand may fit each other in every shape, and still be of two models.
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

}  // namespace

AdapterFormat::~AdapterFormat() = default;
Auditor::~Auditor() = default;
Finder::~Finder() = default;
ModelLibrary::~ModelLibrary() = default;
OpenModel::~OpenModel() = default;
StagePlanReader::~StagePlanReader() = default;

std::pair<std::string, int> surest_format(const Registry& registry, const Location& path) {
  std::pair<std::string, int> best;
  for (const std::string& name : registry.names<Format>()) {
    const int sureness =
        call_plugin<Format>(registry, name, [&](const Format& format) { return format.recognise(path); });
    if (sureness > best.second) best = {name, sureness};
  }
  return best;
}

Checkpoint read_checkpoint(const Registry& registry, const std::string& format, const Location& path) {
  Checkpoint checkpoint = call_plugin<Format>(registry, format, [&](const Format& one) {
    Checkpoint found = one.read(path);
    // The shipped ones are held to this by the tests, and may have a million pieces.
    if (!registry.is_shipped<Format>(format)) require_sound_pieces(found);
    return found;
  });
  require_one_job(checkpoint);
  return checkpoint;
}

}  // namespace shardwright
