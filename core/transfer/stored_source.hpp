// A stored tensor as a Source. It verifies checksums and compares replicas with the bytes that pass through.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <shardwright/format.hpp>
#include <shardwright/source.hpp>

#include "transfer/coverage.hpp"
#include "transfer/difference.hpp"
#include "transfer/likeness.hpp"
#include "transfer/runs.hpp"
#include "transfer/source_files.hpp"
#include "transfer/verifier.hpp"

namespace shardwright {

struct ReadOptions {
  /// If false, the first copy of each element is taken and the others are not read.
  bool compare_replicas = true;
  /// If false, damage is only collected, for problems() to return.
  bool throw_on_damage = true;
  /// If false, a read of part of an extent reads the rest too, so that no value is handed out before it is verified.
  /// If true, the rest is left to later reads and to OpenCheckpoint::finish, which must come before any result.
  bool defers_checksums = false;
};

/// How a tensor is put together from its pieces. Like tensors share one.
struct Assembly {
  explicit Assembly(const StoredTensor& tensor);

  Coverage coverage;
  /// From each piece to the whole tensor. Empty unless that is small, and so is read at once.
  std::vector<Runs> runs;
};

/// A checkpoint and its open files, shared by the sources that read it.
struct OpenCheckpoint {
  explicit OpenCheckpoint(Checkpoint contents);

  /// Verifies all that its sources have deferred, and throws if any of it is damaged. See Verifier::finish.
  void finish(Work& work) const;

  Checkpoint checkpoint;
  SourceFiles files;
  Verifier verifier;
  /// Guards the assemblies, and what the sources find.
  mutable std::mutex mutex;
  mutable ByLikeness<Assembly> assemblies;
};

/// Whether a checksum covers every stored value of the checkpoint's tensors.
bool has_checksums(const Checkpoint& checkpoint);

class StoredSource final : public Source {
 public:
  /// `tensor` lies in `from`'s files, and must live as long as this or `from` does.
  StoredSource(std::shared_ptr<const OpenCheckpoint> from, const StoredTensor& tensor, ReadOptions options);

  void read(const Region& region, std::span<std::byte> out) const override;
  void expect(const Region& region, ReadPlan& plan) const override;

  /// Reads a region from one rank's file and no other. Returns false unless that file holds just that region.
  bool read_from_rank(std::int64_t rank, const Region& region, std::span<std::byte> out) const;
  /// Names what that would read, and returns the same.
  bool expect_from_rank(std::int64_t rank, const Region& region, ReadPlan& plan) const;

  /// What is wrong with the tensor, as far as it has been read. It verifies what deferred reads have left.
  std::vector<std::string> problems() const;

 private:
  using Use = std::function<void(const Runs&, std::span<const std::byte>)>;

  std::optional<std::size_t> piece_of_rank(std::int64_t rank, const Region& region) const;
  bool takes_round_trips(const Region& region) const;
  bool gather(const Region& region, std::span<std::byte> out, bool may_defer) const;
  void expect_values(const Region& region, bool may_defer, ReadPlan& plan) const;
  bool may_defer() const { return options_.defers_checksums || !options_.throw_on_damage; }
  bool is_read(std::size_t piece, const Region& region) const;
  void fetch(std::size_t piece, std::int64_t offset, std::span<std::byte> out) const;
  bool fill_from(std::size_t piece, const Region& region, std::span<std::byte> out) const;
  void fill_by(const Runs& all, std::size_t piece, const Region& what, const Region& region,
               std::span<std::byte> out) const;
  const Coverage& coverage() const { return assembly_->coverage; }
  void expect_from(const Piece& piece, const Region& what, bool is_compared, const ReadLimits& limits,
                   ReadPlan& plan) const;
  bool compare_with(std::size_t piece, const Region& region, std::span<const std::byte> held) const;
  void stream(const Runs& runs, std::size_t piece, const Region& what, const Region& region, const Use& use) const;
  bool passes(std::size_t piece, bool may_defer) const;
  bool are_first_copies_sound() const;
  std::string checksum_problem(std::size_t piece) const;
  std::string holder(std::size_t piece) const;
  void report_damage() const;

  std::shared_ptr<const OpenCheckpoint> from_;
  const StoredTensor& tensor_;
  std::shared_ptr<const Assembly> assembly_;
  ReadOptions options_;
  /// It has a gap, or replicas that differ.
  mutable std::atomic<bool> is_inconsistent_;
  /// By piece. Empty while no replica differs.
  mutable std::vector<Difference> differences_;
};

}  // namespace shardwright
