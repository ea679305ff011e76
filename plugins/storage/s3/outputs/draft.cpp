#include "draft.hpp"

#include <fmt/format.h>

#include <numeric>
#include <random>
#include <shardwright/finder.hpp>
#include <shardwright/text.hpp>
#include <shardwright/work.hpp>
#include <utility>

#include "writer.hpp"

namespace shardwright::s3 {
namespace fs = std::filesystem;
namespace {

constexpr std::int64_t usual_part_bytes = 8 << 20;
/// Each file has two parts waiting, its first and its latest. So many files get the least that S3 takes.
constexpr std::int64_t least_part_bytes = 5 << 20;
constexpr std::size_t few_files = 16;
constexpr std::int64_t max_object_bytes = std::int64_t{5} << 40;
constexpr std::size_t max_key_bytes = 1024;

constexpr std::string_view marker_text =
    "Shardwright is putting this output in place, or was stopped while it did. Files may be missing.\n"
    "Run the same command again to finish it.\n";

std::string random_name() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

bool have_same_files(const std::vector<Record::Weights>& a, const std::vector<Record::Weights>& b) {
  return std::ranges::equal(a, b, [](const Record::Weights& one, const Record::Weights& other) {
    return one.name == other.name && one.size_bytes == other.size_bytes && one.part_bytes == other.part_bytes;
  });
}

}  // namespace

class BucketDraft::File final : public WritableFile {
 public:
  File(BucketDraft& draft, std::size_t number, Uploader::Kind kind) : draft_(draft), number_(number), kind_(kind) {}

  void write(std::int64_t offset_bytes, std::span<const std::byte> bytes) override {
    // The small ones get their uploads together, at the end.
    if (kind_ == Uploader::Kind::values && offset_bytes + std::ssize(bytes) >= draft_.further_part_bytes_)
      draft_.create_uploads({number_}, false);
    draft_.uploader_->write(number_, offset_bytes, {reinterpret_cast<const char*>(bytes.data()), bytes.size()}, kind_);
  }

 private:
  BucketDraft& draft_;
  std::size_t number_;
  Uploader::Kind kind_;
};

BucketDraft::BucketDraft(const BucketVolume& volume, Outputs& outputs, const fs::path& target,
                         const DraftOptions& options)
    : volume_(volume),
      outputs_(outputs),
      path_(target),
      may_resume_(options.may_resume),
      bucket_(volume.client(), Place::of(target).bucket),
      target_(bucket_, Place::of(target).key, volume.status(target).kind == FileStatus::Kind::file),
      lease_(bucket_, Place::of(target).key, options.share),
      record_{.job = fmt::format("{:016x}", options.job),
              .share = options.share,
              .prefix = target_.prefix(),
              .run = random_name(),
              .draft = random_name()} {
  const std::lock_guard lock(outputs_.mutex);
  if (!record_.share.empty()) outputs_.shared_prefixes.insert(record_.prefix);
}

BucketDraft::~BucketDraft() {
  const CurrentWork none(nullptr);
  uploader_.reset();
  std::unique_lock lock(outputs_.mutex);
  std::erase_if(outputs_.drafts, [this](const auto& entry) { return entry.second == this; });
  outputs_.shared_prefixes.erase(record_.prefix);
  lock.unlock();
  try {
    if (is_started_ && !is_kept_) abandon();
  } catch (const std::exception&) {
    // The next job for this output clears what is left.
    return;
  }
}

// It only names the draft, to the volumes of all processes. Where the hidden folder lies is not known before start().
fs::path BucketDraft::folder() const { return path_ / fmt::format(".{}-{}", record_.run, record_.share); }

void BucketDraft::require_storable(const std::string& name, std::int64_t size_bytes) const {
  const std::string key = target_.key_of(name);
  const std::string failure = "cannot write " + bucket_.place(key).string();
  if (key.size() > max_key_bytes || !is_utf8(key)) {
    throw Error(failure, {.cause = fmt::format("a key in S3 is UTF-8, of at most {} bytes", max_key_bytes),
                          .works = "a shorter prefix, or another name for the file"});
  }
  if (size_bytes > max_object_bytes) {
    throw Error(failure, {.cause = fmt::format("it has {}, and the limit is 5 TiB", human_bytes(size_bytes)),
                          .works = "more ranks, or a smaller --max-file-size"});
  }
}

void BucketDraft::start(const Sizes& files, std::int64_t total_bytes) {
  const std::int64_t part_bytes = files.size() > few_files ? least_part_bytes : usual_part_bytes;
  for (const auto& [name, size_bytes] : files) {
    require_storable(name, size_bytes);
    numbers_[name] = record_.weights.size();
    record_.weights.push_back({name, size_bytes, part_bytes_for(size_bytes, part_bytes)});
    record_.keys.insert(target_.key_of(name));
    total_bytes -= size_bytes;
  }
  further_part_bytes_ = part_bytes_for(total_bytes, usual_part_bytes);
  if (lease_.earlier()) inherit(*lease_.earlier());
  is_started_ = true;
  lease_.take(record_);
  bucket_.for_each(2, [&](std::size_t item) {
    // Keys that may not delete could never finish, and should learn that now.
    if (item == 0) bucket_.remove(lease_.root() + "nothing");
    if (item == 1) at_start_ = target_.files();
  });
  place_weights();
  uploader_ = uploader_for(bucket_, lease_.root(), record_);
  std::vector<std::size_t> numbers(files.size());
  std::iota(numbers.begin(), numbers.end(), 0);
  // An upload with no parts may be gone, and is no loss.
  for (const std::size_t number : numbers) {
    if (uploader_->file(number).sent.empty()) uploader_->set_upload(number, {});
  }
  create_uploads(numbers, true);
  clear_earlier();
  const std::lock_guard lock(outputs_.mutex);
  outputs_.drafts[folder()] = this;
}

void BucketDraft::inherit(const Record& earlier) {
  const bool is_same_job = earlier.job == record_.job;
  // Without the record, the same command could not finish what it has begun to publish.
  is_kept_ = owns_target();
  search_ = Search::also_by_key;
  record_.keys.insert(earlier.keys.begin(), earlier.keys.end());
  record_.uploads = earlier.uploads;
  // Another job that still runs may publish a few more files before its uploads are aborted.
  if (is_same_job || record_.share.empty()) {
    record_.publishers = earlier.publishers;
    record_.replaced = earlier.replaced;
  }
  if (!is_same_job || !may_resume_ || !have_same_files(earlier.weights, record_.weights)) return;
  record_.is_resumed = true;
  record_.draft = earlier.draft;
  record_.headers = earlier.headers;
  record_.weights = earlier.weights;
}

/// Finds those that an earlier run has completed, and chooses which are staged.
void BucketDraft::place_weights() {
  // Other machines may still be deleting what they have set aside.
  const bool is_being_replaced =
      !record_.share.empty() && !record_.is_resumed &&
      std::ranges::any_of(at_start_, [](const auto& file) { return file.first.starts_with(aside_prefix); });
  bucket_.for_each(record_.weights.size(), [&](std::size_t item) {
    Record::Weights& file = record_.weights[item];
    const auto is_at = [&](const std::string& key) {
      return record_.is_resumed && target_.has_from(record_.draft, key, file.size_bytes);
    };
    const bool is_occupied = at_start_.contains(file.name);
    file.is_complete = is_occupied && is_at(target_.key_of(file.name));
    if (file.is_complete) {
      file.is_staged = false;
    } else if (file.is_staged) {
      file.is_complete = is_at(staged_key_of(lease_.root(), record_, file.name));
    } else if (is_occupied || is_being_replaced) {
      file.is_staged = true;
      file.upload_id.clear();
    }
    if (file.is_complete) file.upload_id.clear();
  });
}

void BucketDraft::create_uploads(const std::vector<std::size_t>& files, bool must_save) {
  const std::lock_guard lock(record_mutex_);
  std::vector<std::size_t> lacking;
  std::vector<std::pair<std::string, std::string>> places;
  for (const std::size_t number : files) {
    const UploadedFile& one = uploader_->file(number);
    if (one.is_complete || !one.upload.id.empty()) continue;
    lacking.push_back(number);
    places.emplace_back(one.name, one.staged_key.empty() ? target_.key_of(one.name) : one.staged_key);
  }
  const std::vector<Upload> uploads = begin_uploads(places);
  for (std::size_t n = 0; n < lacking.size(); ++n) {
    uploader_->set_upload(lacking[n], uploads[n]);
    if (lacking[n] < record_.weights.size()) record_.weights[lacking[n]].upload_id = uploads[n].id;
  }
  if (must_save || !lacking.empty()) lease_.save(record_);
}

std::vector<Upload> BucketDraft::begin_uploads(const std::vector<std::pair<std::string, std::string>>& places) {
  const std::size_t known_keys = record_.keys.size();
  for (const auto& place : places) record_.keys.insert(place.second);
  if (record_.keys.size() > known_keys) lease_.save(record_);
  // A request that fails may have created one all the same.
  const Search before = std::exchange(search_, Search::also_by_key);
  std::vector<Upload> uploads(places.size());
  std::mutex mutex;
  bucket_.for_each(places.size(), [&](std::size_t item) {
    uploads[item] = bucket_.create_upload(places[item].second, {md5_of(places[item].first), record_.draft});
    const std::lock_guard own(mutex);
    record_.uploads[uploads[item].id] = uploads[item].key;
  });
  if (std::ranges::none_of(uploads, &Upload::may_have_twin)) search_ = before;
  return uploads;
}

/// A run that is still alive can then publish nothing.
void BucketDraft::clear_earlier() {
  if (!lease_.earlier()) return;
  std::map<std::string, std::string> kept;
  for (std::size_t w = 0; w < record_.weights.size(); ++w) {
    if (const Upload& upload = uploader_->file(w).upload; !upload.id.empty()) kept[upload.id] = upload.key;
  }
  abort_uploads(bucket_, record_, search_, kept);
  record_.uploads = kept;
  remove_below(bucket_, lease_.root(), {lease_.key(), folder_of(lease_.root(), record_)});
}

std::unique_ptr<WritableFile> BucketDraft::create(const std::string& name, const Location& /*source*/) {
  require_storable(name, 0);
  // All the machines that fill one folder write these. The marker is only ever written over.
  const bool is_staged = !record_.share.empty() || (at_start_.contains(name) && name != unfinished_name);
  // Unlike weights, those of an earlier run may differ.
  const std::string staged_key = is_staged ? staged_key_of(lease_.root(), record_, record_.run + name) : "";
  numbers_[name] =
      uploader_->add({.name = name, .part_bytes = further_part_bytes_, .grows = true, .staged_key = staged_key});
  return std::make_unique<File>(*this, numbers_[name], Uploader::Kind::values);
}

std::unique_ptr<WritableFile> BucketDraft::open(const std::string& name) {
  if (!numbers_.contains(name))
    throw Error("cannot write " + bucket_.place(target_.key_of(name)).string(),
                {.cause = "the draft has no such file"});
  return std::make_unique<File>(*this, numbers_[name], Uploader::Kind::header);
}

std::unique_ptr<DraftWriter> BucketDraft::writer(const Drafted& drafted) const {
  return writer_for(bucket_, drafted, lease_.root(), record_, uploader_);
}

// The job id in the headers depends on what the target holds. A part that is sent can be neither read nor mended.
void BucketDraft::require_same_headers() {
  if (!uploader_->keeps_earlier_headers() || uploader_->headers() == record_.headers) return;
  record_.weights.clear();
  lease_.save(record_);
  throw Error("cannot finish what an earlier run began at " + target_.string(),
              {.cause = "the files there have changed since, and with them the job id that it put into the headers",
               .works = "the same command again, which starts over"});
}

void BucketDraft::complete_staged() {
  std::vector<const UploadedFile*> staged;
  for (const auto& entry : numbers_) {
    if (const UploadedFile& one = file(entry.first); !one.staged_key.empty() && !one.is_complete)
      staged.push_back(&one);
  }
  bucket_.for_each(staged.size(), [&](std::size_t item) {
    const UploadedFile& one = *staged[item];
    bucket_.complete(one.upload, one.sent, true);
    if (!target_.has_from(record_.draft, one.staged_key, one.size_bytes)) throw bucket_.upload_is_gone(one.upload);
  });
  for (const UploadedFile* one : staged) record_.uploads.erase(one->upload.id);
}

void BucketDraft::finish(const DraftSummary& summary) {
  last_names_ = summary.last_names;
  require_same_headers();
  record_.headers = uploader_->headers();
  if (record_.share.empty()) create(std::string(unfinished_name), {})->write(0, std::as_bytes(std::span(marker_text)));
  std::vector<std::size_t> numbers;
  for (const auto& entry : numbers_) numbers.push_back(entry.second);
  create_uploads(numbers, true);
  uploader_->load();
  // What was never written is taken for padding, so what was lost must not pass for that.
  if (const std::int64_t lost_bytes = summary.tensor_bytes - uploader_->tensor_bytes(); lost_bytes > 0) {
    lease_.require_held();
    throw Error("cannot write " + target_.string(),
                {.cause = fmt::format("the bucket lacks {} of what was sent to it", human_bytes(lost_bytes)),
                 .works = "the same command again, while nothing else removes uploads or files there"});
  }
  uploader_->send_all(numbers);
  complete_staged();
  if (record_.share.empty()) judged_ = target_.files();
  forget_target();
  is_finished_ = true;
}

void BucketDraft::forget_target() const {
  volume_.forget_listings();
  const std::lock_guard lock(outputs_.mutex);
  outputs_.marks.clear();
}

std::string BucketDraft::keep() {
  if (!uploader_ || !may_resume_ || uploader_->tensor_bytes() <= 0) return {};
  is_kept_ = true;
  const CurrentWork none(nullptr);
  uploader_->push_all();
  return bucket_.place(lease_.root().substr(0, lease_.root().size() - 1)).string();
}

void BucketDraft::abandon() {
  if (const std::optional<Record> now = lease_.current(); !lease_.is_held_by(now)) {
    // The run that took over may go on with some of these uploads, and may not know of the others.
    Record own{.prefix = record_.prefix, .uploads = record_.uploads};
    std::erase_if(own.uploads, [&](const auto& upload) { return now && now->uploads.contains(upload.first); });
    abort_uploads(bucket_, own, Search::by_prefix);
    if (!now || now->draft != record_.draft) remove_below(bucket_, folder_of(lease_.root(), record_));
    return;
  }
  if (may_have_marked_) {
    if (!is_target_untouched()) return;
    // Only now can no request that is late still complete one.
    abort_uploads(bucket_, record_, search_);
    if (!is_target_untouched()) return;
    const std::string marker(unfinished_name);
    if (!judged_.contains(marker) && target_.has_from(record_.draft, target_.key_of(marker), std::ssize(marker_text)))
      bucket_.remove(target_.key_of(marker));
  }
  clear();
}

void BucketDraft::clear() {
  bool has_all = true;
  bucket_.for_each(2, [&](std::size_t item) {
    if (item == 0) has_all = abort_uploads(bucket_, record_, search_);
    if (item == 1) remove_below(bucket_, lease_.root(), {lease_.key()});
  });
  lease_.give_up();
  // Two shares that end at once may each have left an upload to the other.
  if (record_.uploads.clear(); !has_all) abort_uploads(bucket_, record_, search_);
}

}  // namespace shardwright::s3
