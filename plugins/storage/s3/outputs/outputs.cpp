// The half of the volume that writes.
#include "outputs.hpp"

#include <algorithm>

#include "../volume.hpp"
#include "draft.hpp"
#include "writer.hpp"

namespace shardwright::s3 {
namespace fs = std::filesystem;
namespace {

/// A mark takes a request, and the host asks for those of a folder one by one.
constexpr std::size_t marks_at_once = 256;

BucketDraft* draft_around(Outputs& outputs, const std::string& path) {
  const std::lock_guard lock(outputs.mutex);
  for (const auto& [folder, draft] : outputs.drafts) {
    if ((path + '/').starts_with(folder + '/')) return draft;
  }
  return nullptr;
}

}  // namespace

bool Outputs::is_shared(const std::string& key) {
  const std::lock_guard lock(mutex);
  return std::ranges::any_of(shared_prefixes, [&](const std::string& prefix) { return key.starts_with(prefix); });
}

bool BucketVolume::was_written_as(const fs::path& file, const std::string& name) const {
  const Place place = Place::of(file);
  const auto is_file = [&](const fs::path& path) { return status(path).kind == FileStatus::Kind::file; };
  if (!is_file(file)) return false;
  const std::lock_guard lock(outputs_.mutex);
  if (!outputs_.marks.contains(place.key)) {
    std::vector<std::string> keys{place.key};
    for (const std::string& sibling : list(file.parent_path())) {
      std::string key = Place::of(file.parent_path() / sibling).key;
      if (key > place.key && !outputs_.marks.contains(key) && is_file(file.parent_path() / sibling))
        keys.push_back(std::move(key));
      if (keys.size() == marks_at_once) break;
    }
    const Bucket bucket(client_, place.bucket);
    std::vector<std::optional<std::string>> marks(keys.size());
    bucket.for_each(keys.size(), [&](std::size_t item) {
      if (const auto object = bucket.head(keys[item])) marks[item] = object->mark.name;
    });
    for (std::size_t k = 0; k < keys.size(); ++k) outputs_.marks[keys[k]] = marks[k];
  }
  // Another machine has moved it since it was listed, so it is in nobody's way. A refused HEAD has thrown above.
  const std::optional<std::string>& mark = outputs_.marks[place.key];
  return !mark || *mark == md5_of(name);
}

std::unique_ptr<OutputDraft> BucketVolume::draft(const fs::path& target, const DraftOptions& options) const {
  return std::make_unique<BucketDraft>(*this, outputs_, target, options);
}

std::unique_ptr<WritableFile> BucketVolume::open_drafted(const fs::path& file) const {
  BucketDraft* own = draft_around(outputs_, file);
  if (own == nullptr)
    throw Error("cannot write " + Place::of(file).string(), {.cause = "no draft of this process has such a file"});
  return own->open(file.lexically_relative(own->folder()));
}

std::unique_ptr<DraftWriter> BucketVolume::draft_writer(const Drafted& drafted) const {
  if (const BucketDraft* own = drafted.process == 0 ? draft_around(outputs_, drafted.folder) : nullptr)
    return own->writer(drafted);
  const Place target = Place::of(drafted.folder.parent_path());
  const Bucket bucket(client_, target.bucket);
  const std::string name = drafted.folder.filename();
  const Lease lease(bucket, target.key, name.substr(name.find('-') + 1));
  const std::optional<Record>& record = lease.earlier();
  if (!record || !name.starts_with('.' + record->run + '-')) {
    throw Error("cannot reach " + target.string(),
                {.cause = "the first process has begun the output there, and this one finds no record of that",
                 .works = "the same endpoint and keys in all processes, and no other job for that output"});
  }
  return writer_for(bucket, drafted, lease.root(), *record, nullptr);
}

}  // namespace shardwright::s3
