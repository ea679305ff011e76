// What a draft is, and which run has it: one object in the draft's hidden folder.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "bucket.hpp"

namespace shardwright::s3 {

struct Record {
  struct Weights {
    std::string name{};
    std::int64_t size_bytes = 0;
    std::int64_t part_bytes = 0;
    std::string upload_id{};
    bool is_complete = false;
    bool is_staged = false;
  };

  std::string job{};
  std::string share{};
  /// What the output's keys start with.
  std::string prefix{};
  /// Both are random. A run that goes on from another keeps its draft.
  std::string run{};
  std::string draft{};
  bool is_resumed = false;
  std::vector<Weights> weights{};
  /// A checksum of the weights' headers, recorded before any part with a header in it is sent.
  std::string headers{};

  // The rest passes on to any run that takes over, since it must clear up after this one.

  /// A key is recorded before its upload is created, so that the upload is found even if its id never arrives.
  std::set<std::string> keys{};
  /// By id, the keys of the uploads that may be open.
  std::map<std::string, std::string> uploads{};
  /// The drafts that have begun to publish, and the ETag of each file that they were allowed to replace.
  std::set<std::string> publishers{};
  std::map<std::string, std::string> replaced{};

  /// Nothing if there is none in that folder, or none that can be understood.
  static std::optional<Record> read(const Bucket& bucket, const std::string& root);
};

/// No lock in a bucket ends with its process, and nothing tells a killed job from a slow one. So the later of two runs
/// takes the record over, and the earlier finds that out whenever it writes there.
class Lease {
 public:
  /// Reads what an earlier run has left for the output at `target`.
  Lease(Bucket bucket, const std::string& target, const std::string& share);

  /// What the keys in the hidden folder start with.
  const std::string& root() const { return root_; }
  std::string key() const;
  const std::optional<Record>& earlier() const { return earlier_; }

  /// Throws if another run has written there since the constructor looked.
  void take(const Record& record);
  /// Both throw if another run has taken over.
  void require_held();
  void save(const Record& record);
  /// What is recorded now, by whichever run.
  std::optional<Record> current();
  bool is_held_by(const std::optional<Record>& record) const { return record && record->run == run_; }
  void give_up();

  Error taken_over() const;

 private:
  bool write(const Record& record);

  Bucket bucket_;
  std::string target_;
  std::string root_;
  /// For keys that may not write beside the output.
  std::string inner_root_;
  std::optional<Record> earlier_;
  std::string etag_;
  std::string run_;
};

}  // namespace shardwright::s3
