// An output appears whole or not at all: it is written beside its place, synced, then renamed.
#pragma once

#include <filesystem>
#include <memory>
#include <shardwright/storage.hpp>
#include <string>
#include <vector>

#include "base/file.hpp"

namespace shardwright {

/// A hidden folder to write in. Destroying it removes whatever was not published. If the process is killed instead,
/// the next run of the same job takes the folder over, and any other job for that output clears it.
///
///     .out.partial/lock                 held while a job runs; names what that job set out to publish
///     .out.partial/job-ID-RUN/files     the output
///     .out.partial/job-ID-RUN/journal   what of it is finished
///     .out.partial/job-ID-RUN/old       the output before it, between two renames
///
/// RUN is random. So where a file system has no locks, a second job takes the first one's paths away, and cannot be
/// written over by it.
class Staging final : public OutputDraft, public SharedTarget {
 public:
  Staging(const std::filesystem::path& target, DraftOptions options);
  ~Staging() override;
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  const std::filesystem::path& target() const { return target_; }
  std::filesystem::path folder() const override { return own_ / "files"; }
  std::filesystem::path journal() const override { return own_ / "journal"; }
  bool owns_target() const override;

  /// Makes `files` at their sizes, and removes all others. Those of an earlier run keep their contents.
  /// Throws first if there is no room for `total_bytes`. Until this call, an earlier run's work outlasts an error.
  void start(const Sizes& files, std::int64_t total_bytes) override;
  /// The subfolders made for it are no more open than those around `source`.
  std::unique_ptr<WritableFile> create(const std::string& name, const Location& source) override;
  std::string keep() override;

  SharedTarget* shared_target() override { return this; }
  bool is_in_target(const std::string& name) const override;
  Versions versions_of(const std::vector<std::string>& names) const override;
  void set_aside(const Versions& files, const std::string& index) override;
  void delete_aside(const std::string& subfolder) override;

  /// Makes the folder the target. An old target is removed only once the new one is in its place.
  void publish(bool replace) override;
  void publish_files(const std::vector<std::string>& names, bool replace) override;
  /// Makes one staged file the target.
  void publish_as_file(const std::string& name, bool replace);

 private:
  Staging(DraftOptions options, std::filesystem::path target);

  void lock();
  void take_over();
  void clear();
  std::filesystem::path make_way_for(const std::string& name, const Location& source) const;
  void make_subfolders(const std::filesystem::path& below, const Location& source) const;
  std::string seal_of(const std::filesystem::path& output) const;
  void insist_on_sync() { options_.sync = true; }
  void sync_files() const;
  void sync_folders(std::filesystem::path innermost) const;

  DraftOptions options_;
  std::filesystem::path target_;
  std::filesystem::path root_;
  std::filesystem::path own_;
  /// The innermost folder around the target that was there before.
  std::filesystem::path anchor_;
  std::unique_ptr<File> lock_;
  bool is_kept_ = false;
};

/// Where a whole output for `target` is staged.
std::filesystem::path staging_folder(const std::filesystem::path& target);
/// The output that a killed job had moved away from `target` to make room; empty if there is none.
std::filesystem::path displaced_output(const std::filesystem::path& target);

}  // namespace shardwright
