// A bucket as one job sees it.
#pragma once

#include <memory>
#include <shardwright/storage.hpp>

#include "client.hpp"
#include "outputs/outputs.hpp"

namespace shardwright::s3 {

class Listings;
class Watcher;

class BucketVolume final : public Volume {
 public:
  /// `root` is the place that the job named.
  explicit BucketVolume(const std::filesystem::path& root);
  ~BucketVolume() override;

  FileStatus status(const std::filesystem::path& path) const override;
  FileIdentity identity(const std::filesystem::path& file) const override;
  std::vector<std::string> list(const std::filesystem::path& folder) const override;
  std::unique_ptr<ReadableFile> open(const std::filesystem::path& file) const override;
  std::unique_ptr<ReadQueue> read_queue(std::int64_t total_bytes) const override;
  std::size_t parallel_reads() const override;

  // These are in outputs/outputs.cpp.
  bool was_written_as(const std::filesystem::path& file, const std::string& name) const override;
  std::unique_ptr<OutputDraft> draft(const std::filesystem::path& target, const DraftOptions& options) const override;
  std::unique_ptr<WritableFile> open_drafted(const std::filesystem::path& file) const override;
  std::unique_ptr<DraftWriter> draft_writer(const Drafted& drafted) const override;

  const std::shared_ptr<const Client>& client() const { return client_; }
  /// After a write: what is asked next is asked of the server.
  void forget_listings() const;

 private:
  std::shared_ptr<const Client> client_;
  std::unique_ptr<Listings> listings_;
  std::unique_ptr<Watcher> watcher_;
  http::Reader reader_;
  mutable Outputs outputs_;
};

}  // namespace shardwright::s3
