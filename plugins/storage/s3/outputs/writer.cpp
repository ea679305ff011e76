#include "writer.hpp"

#include <atomic>
#include <shardwright/text.hpp>
#include <utility>

#include "../../http/client.hpp"

namespace shardwright::s3 {
namespace {

/// An object cannot be added to, so the journal is many objects: about so many for each process.
constexpr std::int64_t journal_objects = 256;
constexpr std::int64_t least_journal_step_bytes = 4 << 20;

class BucketWriter final : public DraftWriter {
 public:
  BucketWriter(const Bucket& bucket, const Drafted& drafted, const std::string& root, const Record& record,
               std::shared_ptr<Uploader> uploader)
      : bucket_(bucket),
        journal_folder_(folder_of(root, record) + "journal/"),
        is_resumed_(record.is_resumed),
        is_first_(uploader != nullptr),
        uploader_(is_first_ ? std::move(uploader) : uploader_for(bucket, root, record)),
        journal_step_bytes_(std::max(least_journal_step_bytes, drafted.total_bytes / journal_objects)) {
    std::map<std::string_view, std::size_t> by_name;
    for (const Record::Weights& file : record.weights) by_name.emplace(file.name, by_name.size());
    for (const auto& file : drafted.files) {
      const auto found = by_name.find(file.first);
      numbers_.push_back(found == by_name.end() ? std::nullopt : std::optional(found->second));
    }
    uploader_->share_scratch(drafted.total_bytes);
  }

  void write(std::size_t /*thread*/, std::size_t file, std::int64_t offset_bytes,
             std::span<const std::byte> bytes) override {
    unrecorded_bytes_ += std::ssize(bytes);
    if (unrecorded_bytes_ >= journal_step_bytes_) record({});
    uploader_->write(numbers_.at(file).value(), offset_bytes,
                     {reinterpret_cast<const char*>(bytes.data()), bytes.size()}, Uploader::Kind::values);
  }

  // The first process keeps what it holds, since its draft fills in the headers.
  void finish() override {
    if (!is_first_) return suspend();
    save_journal();
  }

  void suspend() override {
    save_journal();
    uploader_->push_all();
  }

  void record(std::string_view lines) override {
    const std::lock_guard lock(mutex_);
    lines_ += lines;
    if (lines_.empty() || unrecorded_bytes_ < journal_step_bytes_ || !saving_.is_done()) return;
    saving_.wait();
    unrecorded_bytes_ = 0;
    saving_ = bucket_.client().http()->pool().start([this, text = std::exchange(lines_, {})] { put(text); });
  }

  std::string recorded() const override {
    const std::vector<Object> objects = is_resumed_ ? bucket_.list(journal_folder_) : std::vector<Object>();
    std::vector<std::string> texts(objects.size());
    bucket_.for_each(objects.size(), [&](std::size_t item) {
      texts[item] = bucket_.read(objects[item], 0, objects[item].size_bytes).value_or("");
    });
    return join(texts, "");
  }

  std::optional<bool> holds(std::size_t file, std::int64_t offset_bytes, std::int64_t size_bytes) const override {
    return uploader_->holds(numbers_.at(file).value(), offset_bytes, size_bytes);
  }

 private:
  void put(const std::string& lines) const {
    const std::string md5 = md5_of(lines);
    bucket_.put(journal_folder_ + md5, lines, md5);
  }

  void save_journal() {
    if (!lines_.empty()) put(std::exchange(lines_, {}));
    saving_.wait();
  }

  Bucket bucket_;
  std::string journal_folder_;
  bool is_resumed_;
  bool is_first_;
  std::shared_ptr<Uploader> uploader_;
  /// The uploader's number for each of the host's files. A share has only some.
  std::vector<std::optional<std::size_t>> numbers_;
  std::int64_t journal_step_bytes_;
  std::atomic<std::int64_t> unrecorded_bytes_ = 0;
  std::mutex mutex_;
  std::string lines_;
  /// Last, so that it ends first.
  http::Task saving_;
};

}  // namespace

std::string folder_of(const std::string& root, const Record& record) { return root + record.draft + '/'; }

std::string staged_key_of(const std::string& root, const Record& record, const std::string& name) {
  return folder_of(root, record) + "files/" + md5_of(name);
}

std::shared_ptr<Uploader> uploader_for(const Bucket& bucket, const std::string& root, const Record& record) {
  auto uploader = std::make_shared<Uploader>(bucket, folder_of(root, record) + "fragments/", record.is_resumed);
  for (const Record::Weights& file : record.weights) {
    const std::string staged_key = file.is_staged ? staged_key_of(root, record, file.name) : "";
    uploader->add({.name = file.name,
                   .upload = {file.is_staged ? staged_key : record.prefix + file.name, file.upload_id},
                   .size_bytes = file.size_bytes,
                   .part_bytes = file.part_bytes,
                   .is_complete = file.is_complete,
                   .staged_key = staged_key});
  }
  if (record.is_resumed) uploader->load();
  return uploader;
}

std::unique_ptr<DraftWriter> writer_for(const Bucket& bucket, const Drafted& drafted, const std::string& root,
                                        const Record& record, std::shared_ptr<Uploader> uploader) {
  return std::make_unique<BucketWriter>(bucket, drafted, root, record, std::move(uploader));
}

}  // namespace shardwright::s3
