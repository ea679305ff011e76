// A stored tensor as a Source. It checks checksums and compares replicas with the bytes that pass through.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <shardwright/format.hpp>
#include <shardwright/source.hpp>

#include "transfer/checksum.hpp"
#include "transfer/coverage.hpp"
#include "transfer/difference.hpp"
#include "transfer/file_pool.hpp"
#include "transfer/runs.hpp"

namespace shardwright {

struct ReadOptions {
  /// If false, the first copy of each element is taken and the others are not read.
  bool compare_replicas = true;
  /// If false, damage is only collected, for problems() to return.
  bool throw_on_damage = true;
  /// Read only what is asked for, though a piece that is not read whole cannot have its checksum judged.
  bool skips_gaps = false;
};

/// A checkpoint and its open files, shared by the sources that read it.
struct OpenCheckpoint {
  explicit OpenCheckpoint(Checkpoint contents);

  Checkpoint checkpoint;
  FilePool files;
};

class StoredSource final : public Source {
 public:
  /// `tensor` lies in `from`'s files, and must live as long as this or `from` does.
  StoredSource(std::shared_ptr<const OpenCheckpoint> from, const StoredTensor& tensor, ReadOptions options);

  void read(const Region& region, std::span<std::byte> out) const override;

  /// Reads a region from one rank's file and no other. Returns false unless that file holds just that region.
  bool read_from_rank(std::int64_t rank, const Region& region, std::span<std::byte> out) const;

  /// Reads the rest of each piece that was read in part, so that its checksum can be judged.
  void finish() const;
  /// What is wrong with the tensor, as far as it has been read.
  std::vector<std::string> problems() const;

 private:
  using Use = std::function<void(const Runs&, std::span<const std::byte>)>;

  void fetch(std::size_t piece, std::int64_t offset, std::span<std::byte> out) const;
  void fill_from(std::size_t piece, const Region& region, std::span<std::byte> out) const;
  void compare_with(std::size_t piece, const Region& region, std::span<const std::byte> held) const;
  void stream(std::size_t piece, const Region& what, const Region& region, const Use& use) const;
  std::string checksum_problem(std::size_t piece) const;
  std::string holder(std::size_t piece) const;
  void throw_if_damaged() const;

  std::shared_ptr<const OpenCheckpoint> from_;
  const StoredTensor& tensor_;
  ReadOptions options_;
  Coverage coverage_;
  /// Null for a piece that has no checksum.
  std::vector<std::unique_ptr<Checksum>> checksums_;
  mutable std::atomic<bool> damaged_ = false;
  mutable std::mutex mutex_;
  mutable std::map<std::size_t, Difference> differences_;
};

}  // namespace shardwright
