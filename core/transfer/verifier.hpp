// Holds the bytes that are read from a checkpoint's files to their checksums. A checksum belongs to an extent of a
// file and not to a tensor, so it is found however the bytes are reached: through a view, in part, or from two tensors.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <shardwright/format.hpp>
#include <shardwright/source.hpp>
#include <shardwright/work.hpp>
#include <span>
#include <string>
#include <vector>

#include "transfer/checksum.hpp"
#include "transfer/source_files.hpp"

namespace shardwright {

/// Makes an extent of each piece that has a checksum, and sorts each file's extents, as all that follows expects.
/// Call it on what a format has read, before any piece is cut, viewed or moved elsewhere.
void settle_extents(Checkpoint& checkpoint);

/// Bytes in one of a checkpoint's files.
struct FileRange {
  std::size_t file;
  Range bytes;
};

/// From a piece's first byte to its last. Empty for a literal one.
FileRange place_of(const Piece& piece, DType dtype);
/// Those that have any of the bytes.
std::span<const Extent> extents_at(const Checkpoint& checkpoint, FileRange place);

/// The words for a checksum that fails.
std::string failure_in(const Location& file);

/// Thread-safe. Each byte is hashed once, and only extents that are read in part take memory.
class Verifier {
 public:
  /// Both must outlive it.
  Verifier(const Checkpoint& checkpoint, const SourceFiles& files);

  /// Fills `out` from a file. An extent is judged as its last missing byte passes through.
  void read(std::size_t file, std::int64_t offset, std::span<std::byte> out) const;
  /// Reads what is missing of the extents at a place, so that all are judged when it returns.
  void complete(FileRange place) const;
  /// Names what complete() would read, unless that is too much to hold.
  void expect(FileRange place, ReadPlan& plan) const;
  /// Leaves that to finish(), since later reads may bring the rest.
  void defer(FileRange place) const;
  bool is_begun(FileRange place) const;
  /// Whether an extent at a place has been judged, and is damaged.
  bool fails(FileRange place) const;
  bool has_found_damage() const { return has_found_damage_; }

  /// Extents that were deferred, by numbers that mean the same in every run.
  using Debts = std::vector<std::uint64_t>;

  /// While one lives, what this thread's reads defer is added to `debts`.
  class Tally {
   public:
    Tally(const Verifier* verifier, Debts& debts);
    ~Tally();
    Tally(const Tally&) = delete;
    Tally& operator=(const Tally&) = delete;

   private:
    friend Verifier;

    const Verifier* verifier_;
    Debts& debts_;
    Tally* outer_;
  };

  /// Says that what is deferred from now on should be in a tally. If any is not, as when a source reads on threads of
  /// its own, unpaid() stands for all extents.
  void start_tallies() const { has_untallied_ = false; }
  /// Those that have not been found sound since, each once.
  Debts unpaid(Debts debts) const;
  /// Leaves to finish() what an earlier run had deferred.
  void take_over(const Debts& debts) const;

  /// Judges what was deferred, and says what is damaged.
  std::vector<std::string> finish(Work& work) const;
  /// Judges all that is not yet, such as the extents of tensors that are left out. Says which of those are damaged.
  std::vector<std::string> audit_rest(Work& work) const;

 private:
  /// It only ever moves on.
  enum class Stage : std::uint8_t { unread, begun, sound, damaged };

  struct Partial {
    explicit Partial(const Extent& extent) : checksum(extent.bytes.size(), extent.kind) {}

    Checksum checksum;
    /// Held while the rest is read, which two threads need not both do.
    std::mutex completing;
  };

  std::atomic<Stage>& stage(std::size_t file, const Extent& extent) const;
  void advance(std::size_t file, const Extent& extent, Stage to) const;
  /// Completes the open extents that have reached `least`, and describes those that fail.
  std::vector<std::string> judge_all(Stage least, Work& work) const;
  /// The bytes of the file that an extent has not seen yet.
  Ranges missing(std::size_t file, const Extent& extent) const;
  std::string describe_damage(FileRange place) const;
  /// Null once the extent is judged.
  std::shared_ptr<Partial> partial(std::size_t file, const Extent& extent) const;
  void judge(std::size_t file, const Extent& extent, std::uint64_t found) const;

  const Checkpoint& checkpoint_;
  const SourceFiles& files_;
  mutable std::vector<std::vector<std::atomic<Stage>>> stages_;
  mutable std::atomic<bool> has_found_damage_ = false;
  mutable std::atomic<bool> has_untallied_ = false;
  mutable std::atomic<bool> owes_all_ = false;
  mutable std::mutex mutex_;
  mutable std::map<const Extent*, std::shared_ptr<Partial>> partials_;
};

}  // namespace shardwright
