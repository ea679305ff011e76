// An output in a bucket. Each file is a multipart upload to its final key, which nobody sees until it is completed.
// At AWS, deleting or writing a key spoils the uploads that are open for it. So a file whose key may meet that is
// staged: uploaded to a hidden key, and copied within the server once its place is free.
//
//     .out.partial/record.json          the job, the run that has the output, and the ids of the uploads
//     .out.partial/DRAFT/journal/...    which tensors are finished
//     .out.partial/DRAFT/fragments/...  pieces of parts that are not yet whole
//     .out.partial/DRAFT/files/...      the staged files
//     out/.shardwright-unfinished       while the uploads are being completed
#pragma once

#include <mutex>
#include <shardwright/storage.hpp>

#include "../volume.hpp"
#include "leftovers.hpp"
#include "outputs.hpp"
#include "record.hpp"
#include "target.hpp"
#include "uploader.hpp"

namespace shardwright::s3 {

/// It changes nothing before start(), so a job that is refused disturbs no other. The volume must outlive it.
class BucketDraft final : public OutputDraft, public SharedTarget {
 public:
  BucketDraft(const BucketVolume& volume, Outputs& outputs, const std::filesystem::path& target,
              const DraftOptions& options);
  ~BucketDraft() override;
  BucketDraft(const BucketDraft&) = delete;
  BucketDraft& operator=(const BucketDraft&) = delete;

  std::filesystem::path folder() const override;
  std::filesystem::path journal() const override { return folder(); }
  void start(const Sizes& files, std::int64_t total_bytes) override;
  std::unique_ptr<WritableFile> create(const std::string& name, const Location& source) override;
  std::unique_ptr<WritableFile> open(const std::string& name);
  std::unique_ptr<DraftWriter> writer(const Drafted& drafted) const;
  void finish(const DraftSummary& summary) override;
  std::string keep() override;

  // These are in publishing.cpp.
  bool owns_target() const override;
  void publish(bool replace) override;
  void publish_files(const std::vector<std::string>& names, bool replace) override;
  SharedTarget* shared_target() override { return this; }
  bool is_in_target(const std::string& name) const override;
  Versions versions_of(const std::vector<std::string>& names) const override;
  void set_aside(const Versions& files, const std::string& index) override;
  void delete_aside(const std::string& subfolder) override;

 private:
  class File;

  const UploadedFile& file(const std::string& name) const { return uploader_->file(numbers_.at(name)); }
  void require_storable(const std::string& name, std::int64_t size_bytes) const;
  void inherit(const Record& earlier);
  void place_weights();
  /// For those of the files that have none. Unless there are such, the record is saved only if `must_save`.
  void create_uploads(const std::vector<std::size_t>& files, bool must_save);
  /// One for each name, at the key beside it. The caller saves the record, which then has their ids.
  std::vector<Upload> begin_uploads(const std::vector<std::pair<std::string, std::string>>& places);
  void require_same_headers();
  void complete_staged();
  void clear_earlier();
  void forget_target() const;
  void abandon();
  /// Removes all that is left of the draft. The record goes last, since it tells the next run what to look for.
  void clear();

  void begin_publishing();
  void add_marker();
  void add_all();
  /// Returns false if another has written to the place of one.
  bool add_side_by_side(const std::vector<std::string>& names, bool may_replace);
  /// Those that the target lacks, and those `to_replace`. Throws if it has other bytes for one of the rest.
  std::vector<std::string> lacking_among(const std::vector<std::string>& names,
                                         const std::set<std::string>& to_replace) const;
  void require_no_upload_to(const Target::Files& doomed) const;
  bool is_target_untouched() const;

  const BucketVolume& volume_;
  Outputs& outputs_;
  std::filesystem::path path_;
  bool may_resume_;
  Bucket bucket_;
  Target target_;
  Lease lease_;
  /// Threads that write further files may add to the record.
  std::mutex record_mutex_;
  Record record_;
  std::shared_ptr<Uploader> uploader_;
  std::map<std::string, std::size_t> numbers_;
  std::int64_t further_part_bytes_ = 0;
  std::vector<std::string> last_names_;
  Target::Files at_start_;
  /// What was at the target just before the host judged it for the last time.
  Target::Files judged_;
  Search search_ = Search::by_prefix;
  bool is_started_ = false;
  bool is_finished_ = false;
  bool may_have_marked_ = false;
  /// Nothing is removed when it is destroyed: all is done, or the next run needs what is left.
  bool is_kept_ = false;
};

}  // namespace shardwright::s3
