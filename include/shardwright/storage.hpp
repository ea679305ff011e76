// Where checkpoints lie. A storage lists files, reads ranges of them, and writes outputs that appear whole. Formats
// reach it through a Location, so every format works in every storage.
//
//   SHARDWRIGHT_PLUGIN("my_storage", registry) { registry.add<MyStorage>("s3"); }
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <shardwright/extension.hpp>
#include <shardwright/location.hpp>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace shardwright {

struct FileStatus {
  enum class Kind : std::uint8_t { absent, file, folder, other };

  Kind kind = Kind::absent;
  /// Of a file.
  std::int64_t size_bytes = 0;
};

/// Shows that a source did not change while it was read, and that a job which resumes has the same one.
struct FileIdentity {
  /// Tells the file from one that has taken its name, in a storage that can: an inode.
  std::string file{};
  /// Changes with every write: an ETag, a commit, or a size and a time. Empty if there is no such file.
  std::string version{};
  /// Names the bytes, and is the same on every machine: an ETag or a hash. Empty where the storage has no such name.
  std::string contents{};

  bool operator==(const FileIdentity&) const = default;
};

/// The bytes from `offset_bytes` on that fill `out`.
struct ByteRange {
  std::int64_t offset_bytes = 0;
  std::span<std::byte> out;
};

/// Several threads call one at once.
class SHARDWRIGHT_API ReadableFile {
 public:
  virtual ~ReadableFile();

  virtual std::int64_t size() const = 0;
  /// Fills every range, or throws. They are given together so that near ones can be joined, and fetched side by side.
  virtual void read_ranges(std::span<const ByteRange> ranges) const = 0;

  void read(std::int64_t offset_bytes, std::span<std::byte> out) const;
  std::string read_text(std::int64_t offset_bytes, std::int64_t size_bytes) const;
};

/// How the host shapes the reads that it gives a ReadQueue.
struct ReadLimits {
  /// A longer stretch is divided.
  std::int64_t request_bytes = 8 << 20;
  /// Fetching a gap of this size costs less than another request.
  std::int64_t hole_bytes = 256 << 10;
  /// How much all threads together keep in flight or waiting.
  std::int64_t ahead_bytes = 96 << 20;
  /// Each range starts at a multiple of this, in its file and in memory, and its memory goes on to the next multiple.
  /// It divides 4096.
  std::int64_t alignment_bytes = 1;
};

/// Reads that go on while the caller works. One thread makes it, uses it and destroys it.
class SHARDWRIGHT_API ReadQueue {
 public:
  /// Must not return while anything may still write to a range's memory.
  virtual ~ReadQueue();

  virtual ReadLimits limits() const = 0;
  /// Whether a file gains from it, as by default. Asked once for each file of a job.
  virtual bool serves(const ReadableFile& file) const;
  /// `file` was opened by the same volume, and need live only during the call. Any number of reads may be started.
  virtual void start(const ReadableFile& file, const ByteRange& range) = 0;
  /// Waits for the earliest read that has not been waited for, and throws if it failed.
  virtual void finish_oldest() = 0;
};

/// A file of an OutputDraft. Several threads, and several processes, write different ranges of it in any order.
class SHARDWRIGHT_API WritableFile {
 public:
  virtual ~WritableFile();

  virtual void write(std::int64_t offset_bytes, std::span<const std::byte> bytes) = 0;
  /// Comes before the file is closed. Throws if an earlier write has failed.
  virtual void flush();
  /// Starts making what is written durable, without waiting.
  virtual void start_sync();
  virtual void sync();
};

struct DraftOptions {
  /// Runs with one number would write the same bytes, so one may go on from another.
  std::uint64_t job = 0;
  /// Not empty if the files are published one by one. Jobs with different shares may draft for one target at once.
  std::string share{};
  /// Whatever this says, an output that replaces another is durable before the other is deleted.
  bool sync = true;
  /// The most that group and others may do in a new folder, in a storage that has modes.
  std::filesystem::perms allowed = std::filesystem::perms::all;
  /// False if even a run with the same number may have written other bytes.
  bool may_resume = true;
};

/// A storage that cannot publish in one step keeps this file in the target meanwhile. No such folder is read.
inline constexpr std::string_view unfinished_name = ".shardwright-unfinished";

/// What the host knows once an output is written.
struct DraftSummary {
  /// What all processes together wrote of tensors, in this run or an earlier one. Headers and padding do not count.
  std::int64_t tensor_bytes = 0;
  /// Files of these names, in any subfolder, make a loader take a folder for a model. Where files appear one by one,
  /// these come last and in this order, and an old output loses them first. The draft need not have them all.
  std::vector<std::string> last_names{};
};

/// The target of a share, which other machines may be changing too. Names are below it, and no answer is from a cache.
class SHARDWRIGHT_API SharedTarget {
 public:
  /// For each name, what tells its file from one that takes its place.
  using Versions = std::map<std::string, std::string>;

  virtual ~SharedTarget();

  /// Whether it has a drafted file already, with the same bytes.
  virtual bool is_in_target(const std::string& name) const = 0;
  /// Leaves out the files that are gone.
  virtual Versions versions_of(const std::vector<std::string>& names) const = 0;
  /// Moves the files that still have these versions into a subfolder. Its name is `aside_prefix` and a checksum of the
  /// drafted file `index`, so that all machines of a job choose the same.
  virtual void set_aside(const Versions& files, const std::string& index) = 0;
  virtual void delete_aside(const std::string& subfolder) = 0;
};

/// An output that nobody sees until it is published. Destroying it removes whatever was not. One thread calls it.
class SHARDWRIGHT_API OutputDraft {
 public:
  /// Each file's name below the output, and its size in bytes.
  using Sizes = std::vector<std::pair<std::string, std::int64_t>>;

  virtual ~OutputDraft();

  /// Where its files lie in the volume until then.
  virtual std::filesystem::path folder() const = 0;
  /// Makes the files of weights, as zeros. With its other files, the output will take about `total_bytes`.
  virtual void start(const Sizes& files, std::int64_t total_bytes) = 0;
  /// Makes a further file, or empties it. It grows as it is written. `source` is the file that it copies, if any.
  virtual std::unique_ptr<WritableFile> create(const std::string& name, const Location& source) = 0;
  /// Comes once all is written, and before the host judges the target for the last time. A storage that has held bytes
  /// back sends them now, while the job can still be stopped. By default it does nothing.
  virtual void finish(const DraftSummary& summary);
  /// Makes it the target, whole or not at all. Without `replace`, throws if anything has taken that place.
  virtual void publish(bool replace) = 0;

  /// For a share: adds the named files to the target, in order. One that is there must have the same bytes, unless it
  /// is not the first and `replace` is given. By default a storage cannot do this, and throws.
  virtual void publish_files(const std::vector<std::string>& names, bool replace);
  /// With this, `--force` can replace another job's ranks. The draft owns it. By default there is none.
  virtual SharedTarget* shared_target();

  /// Where what is finished is recorded, and what a later draft of the same job gets again, with the same files. It is
  /// a local folder, unless the volume has a DraftWriter. Empty, as by default, if no run can go on from another.
  virtual std::filesystem::path journal() const;
  /// Leaves it for the next run, and says where; or says nothing if no work is worth keeping.
  virtual std::string keep();
  /// Whether what is at the target is there because an earlier run of this job was cut short while publishing.
  virtual bool owns_target() const;
};

/// What one process is about to write into a draft.
struct Drafted {
  std::filesystem::path folder{};
  /// All the files of weights, whether this draft has made them or not.
  OutputDraft::Sizes files{};
  /// The draft's. Empty if nothing is to be recorded.
  std::filesystem::path journal{};
  /// About how much this process will write.
  std::int64_t total_bytes = 0;
  std::size_t threads = 1;
  /// Process 0 has the OutputDraft.
  std::size_t process = 0;
  bool sync = true;
};

/// Takes one process's tensors into a draft, for a storage that gathers them into large writes of its own. The host
/// then fills each file roughly from its start, and writes no byte twice. The headers follow through open_drafted().
class SHARDWRIGHT_API DraftWriter {
 public:
  virtual ~DraftWriter();

  /// Any thread may call this, with its own number. `file` counts in Drafted::files.
  virtual void write(std::size_t thread, std::size_t file, std::int64_t offset_bytes,
                     std::span<const std::byte> bytes) = 0;
  /// Comes once the threads are done. Process 0 can then publish all that was written.
  virtual void finish() = 0;
  /// Comes instead if the job is to go on later. By default it is finish().
  virtual void suspend();

  /// Adds lines to the journal. Any thread may call this. They may get there before the bytes, later, or never.
  virtual void record(std::string_view lines) = 0;
  /// What all the processes of earlier runs added.
  virtual std::string recorded() const = 0;
  /// Whether bytes that an earlier run wrote are there, and need not be written again. With no answer, as by default,
  /// the host reads them back and holds them to their checksums. Any thread may call this.
  virtual std::optional<bool> holds(std::size_t file, std::int64_t offset_bytes, std::int64_t size_bytes) const;
};

/// A storage as one job sees it, so the place for connections, cached listings and a pinned revision. Several threads
/// call it at once. For `s3://bucket/run/a.bin` it is given the path `/bucket/run/a.bin`, with no `..` and no closing
/// slash. A folder is there if a file is below it.
class SHARDWRIGHT_API Volume {
 public:
  virtual ~Volume();

  virtual FileStatus status(const std::filesystem::path& path) const = 0;
  virtual FileIdentity identity(const std::filesystem::path& file) const = 0;
  /// The names of a folder's files and subfolders, in any order.
  virtual std::vector<std::string> list(const std::filesystem::path& folder) const = 0;
  /// Throws if there is no such file.
  virtual std::unique_ptr<ReadableFile> open(const std::filesystem::path& file) const = 0;
  /// For a job that reads about `total_bytes`, one for each thread. With none, as by default, each read is made when
  /// its bytes are needed.
  virtual std::unique_ptr<ReadQueue> read_queue(std::int64_t total_bytes) const;
  /// How many files' headers are worth reading at once. By default one.
  virtual std::size_t parallel_reads() const;
  /// Whether a draft published the file under this name, below some output. `--force` may then replace it whatever its
  /// name. By default no file is known.
  virtual bool was_written_as(const std::filesystem::path& file, const std::string& name) const;

  /// Begins an output. A storage that can only be read leaves these two as they are, to throw.
  virtual std::unique_ptr<OutputDraft> draft(const std::filesystem::path& target, const DraftOptions& options) const;
  /// Opens a file that a draft has made. In a job of several processes, that is the first one's draft.
  virtual std::unique_ptr<WritableFile> open_drafted(const std::filesystem::path& file) const;
  /// With none, as by default, the tensors too are written through open_drafted().
  virtual std::unique_ptr<DraftWriter> draft_writer(const Drafted& drafted) const;
};

/// It is registered under the scheme that it serves.
class SHARDWRIGHT_API Storage : public Extension {
 public:
  static constexpr std::string_view category = "storage";

  ~Storage() override;

  /// Called for each place that a job names. The volume is also asked about the folders around `path`.
  virtual std::shared_ptr<const Volume> connect(const std::filesystem::path& path) const = 0;
  /// If so, an output there is refused before any work. By default it is refused only if no draft can be begun.
  virtual bool is_read_only() const;
};

SHARDWRIGHT_API FileIdentity identity_of(const Location& file);
SHARDWRIGHT_API std::unique_ptr<ReadableFile> open_file(const Location& file);
SHARDWRIGHT_API std::unique_ptr<OutputDraft> start_draft(const Location& target, const DraftOptions& options);
SHARDWRIGHT_API std::unique_ptr<WritableFile> open_drafted(const Location& file);

}  // namespace shardwright
