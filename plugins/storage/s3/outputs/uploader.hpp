// Gathers writes in any order into the parts of multipart uploads, and sends each part once it is whole.
//
// A part with holes waits in memory. When that is full, the part that was written to longest ago moves to the scratch
// file; and when that is full, to the bucket as a fragment. Whoever sends the part puts all these together.
#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <mutex>
#include <set>

#include "../../http/pool.hpp"
#include "bucket.hpp"
#include "fragment.hpp"
#include "scratch.hpp"

namespace shardwright::s3 {

/// A file of a draft. Only the Uploader changes it.
struct UploadedFile {
  std::string name{};
  /// Its id is empty until the upload is created.
  Upload upload{};
  std::int64_t size_bytes = 0;
  std::int64_t part_bytes = 0;
  /// Otherwise it is a file of weights, which has its size from the start and which all processes and runs share.
  bool grows = false;
  /// An earlier run has completed it.
  bool is_complete = false;
  /// The hidden key that it is uploaded to, if that is not its own.
  std::string staged_key{};
  Parts sent{};

  std::int64_t parts() const;
  std::int64_t size_of_part(std::int64_t number) const;
};

/// Any thread may call it. Files count in the order in which they are added, and those of weights come first.
class Uploader {
 public:
  /// The parts that a header touches are sent last, so its bytes may be written more than once.
  enum class Kind : std::uint8_t { values, header };

  /// `folder` is where the fragments go. With `is_resumed`, an earlier run may have sent what is written.
  Uploader(Bucket bucket, std::string folder, bool is_resumed);
  /// Stops all requests.
  ~Uploader();

  std::size_t add(UploadedFile file);
  /// The reference stays valid. What writes change in it may be read only after load() or send_all().
  const UploadedFile& file(std::size_t number) const;
  void set_upload(std::size_t file, Upload upload);
  /// The processes of a job may share a disk, so each gets the share of the scratch space that it has of the work.
  void share_scratch(std::int64_t own_bytes);

  /// Learns from the bucket what other runs and processes have sent of the weights.
  void load();
  bool holds(std::size_t file, std::int64_t offset_bytes, std::int64_t size_bytes) const;
  /// How much of the weights is at hand, here or in the bucket, less the headers of this run.
  std::int64_t tensor_bytes() const;
  /// A checksum of what this run has written of the weights' headers.
  std::string headers() const;
  /// Whether some of that fell into parts that an earlier run has sent, with its own headers in them.
  bool keeps_earlier_headers() const;

  /// Waits while memory is full. Throws if a request has failed.
  void write(std::size_t file, std::int64_t offset_bytes, std::string_view bytes, Kind kind);
  /// Puts all that waits here of the weights into the bucket, for another process or run.
  void push_all();
  /// Sends all the parts of these files, with zeros in their holes.
  void send_all(const std::vector<std::size_t>& files);

 private:
  using PartId = std::pair<std::size_t, std::int64_t>;

  /// What this machine has of a part. The scratch file has the earlier writes.
  struct Held {
    std::vector<Scratch::Slot> slots{};
    std::vector<std::pair<std::int64_t, std::string>> writes{};
    std::int64_t scratch_bytes = 0;
    std::int64_t memory_bytes = 0;
  };

  /// A part that is not yet sent.
  struct OpenPart {
    Spans covered{};
    Held held{};
    /// By age. Those of other runs and processes have 0.
    std::multimap<std::uint64_t, Fragment> fragments{};
    /// Its keys in `in_memory_` and `in_scratch_`.
    std::uint64_t written_at = 0;
    std::uint64_t spilled_at = 0;
    int pushes = 0;
    /// A fragment of another run may have one too, which this run has to write over.
    bool has_header = false;
    bool is_leaving = false;
  };

  /// Sends a part, or pushes a fragment of it.
  struct Errand {
    PartId id{};
    Held held{};
    /// The age of the fragment; 0 for sending.
    std::uint64_t pushed_at = 0;
    /// The memory that it needs besides `held`.
    std::int64_t buffer_bytes = 0;
  };

  using Lock = std::unique_lock<std::mutex>;

  void load_parts(std::size_t file);
  void load_fragment(const Fragment& fragment);
  void write_in_part(const PartId& id, std::int64_t offset_bytes, std::string bytes, Kind kind);
  void note_header(std::size_t file, std::int64_t offset_bytes, std::string_view bytes);
  void make_room(Lock& lock);
  bool move_out_oldest();
  Held take_held(OpenPart& part);
  void release(Held& held);
  void push(const PartId& id);
  void send(const PartId& id);
  void send_if_whole(const PartId& id);
  void dispatch();
  void run(Errand& errand);
  void run_push(Errand& errand);
  void run_send(Errand& errand);
  void pause(Lock& lock);
  void wait(Lock& lock);

  Bucket bucket_;
  std::string folder_;
  bool is_resumed_;
  /// As much again is for the parts that are being sent.
  std::int64_t memory_limit_bytes_;

  mutable std::mutex mutex_;
  std::condition_variable has_changed_;
  Scratch scratch_;
  std::deque<UploadedFile> files_;
  std::map<PartId, OpenPart> open_;
  std::map<std::uint64_t, PartId> in_memory_;
  std::map<std::uint64_t, PartId> in_scratch_;
  std::set<std::string> known_fragments_;
  std::uint64_t clock_ = 0;
  std::int64_t header_bytes_ = 0;
  std::uint64_t headers_ = 0;
  bool keeps_earlier_headers_ = false;
  /// In memory for the open parts; and what errands have taken from them, and will release.
  std::int64_t waiting_bytes_ = 0;
  std::int64_t leaving_memory_bytes_ = 0;
  std::int64_t leaving_scratch_bytes_ = 0;

  std::deque<Errand> queue_;
  std::size_t running_ = 0;
  std::int64_t running_bytes_ = 0;
  /// Fresh memory of a part's size costs a page fault for every 4 KiB.
  std::vector<std::string> spare_buffers_;
  std::exception_ptr failure_;
  std::list<http::Task> tasks_;
};

}  // namespace shardwright::s3
