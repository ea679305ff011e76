// A checkpoint format says where each tensor's pieces lie. It moves no data itself.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <shardwright/account.hpp>
#include <shardwright/copy_on_write.hpp>
#include <shardwright/data.hpp>
#include <shardwright/extension.hpp>
#include <shardwright/location.hpp>
#include <shardwright/plan.hpp>
#include <string>
#include <vector>

namespace shardwright {

enum class ChecksumKind : std::uint8_t {
  /// As docs/native-format.md defines it.
  native,
  /// As zip and zlib compute it.
  crc32,
};

/// A region of a tensor, stored in one place.
struct Piece {
  /// Give like pieces copies of one, and they share its memory.
  CopyOnWrite<Region> region;
  /// An index into Checkpoint::files.
  std::size_t file = 0;
  std::int64_t offset_bytes = 0;
  /// Elements between neighbours along each dim. Empty means dense and row-major, as written pieces must be.
  CopyOnWrite<Shape> strides{};
  /// Of a dense piece's bytes. A format that wants it computed for a piece to be written sets it to 0.
  std::optional<std::uint64_t> checksum{};
  /// If not empty, the bytes of a small dense piece that the file does not hold as they are.
  CopyOnWrite<std::string> literal{};
  /// The same for all of a tensor's pieces.
  ChecksumKind checksum_kind = ChecksumKind::native;
};

/// Pieces may overlap (replicas), and must together cover the tensor.
struct StoredTensor {
  std::string name;
  DType dtype = DType::f32;
  Shape shape;
  std::vector<Piece> pieces{};
};

/// Bytes of a file that have one checksum, such as a zip's record. Any number of pieces may lie in them, in any way.
struct Extent {
  Range bytes;
  std::uint64_t checksum = 0;
  ChecksumKind kind = ChecksumKind::native;

  bool operator==(const Extent&) const = default;
};

/// A file that holds pieces, or describes them.
struct StoredFile {
  /// Relative to Checkpoint::folder.
  std::string name;
  std::int64_t size_bytes = 0;
  /// The rank that it belongs to, in a format with files for each.
  std::optional<std::int64_t> rank{};
  /// Whatever reads a part of one of these verifies all of it. A piece with a checksum of its own needs none.
  std::vector<Extent> extents{};
  /// Tells the job that wrote it from all others, if the file says. The host sets it before describe(), and refuses to
  /// read a mix.
  std::optional<std::uint64_t> job{};
};

/// A file that travels with the weights: config, tokenizer, licence.
struct SideFile {
  std::string name;
  std::int64_t size_bytes = 0;
  std::optional<std::uint64_t> checksum{};
  /// Where it is, if not in the checkpoint's folder under its name.
  Location source{};
  /// If not empty, its text: it was derived, and is in no file.
  std::string literal{};
};

/// A tensor's place in a trainer's nested state.
struct StateEntry {
  /// The keys and list positions that lead to it, such as ["optimizer", "state", "norm.weight", "exp_avg"].
  Data::List path;
  /// It stands for some other value, as U8 bytes that are carried over unchanged.
  bool is_opaque = false;
  /// Why it cannot be read. Only work that needs it fails.
  std::string problem{};
};

/// What a trainer's or an engine's format knows besides its pieces (docs/formats.md).
struct Provenance {
  /// The naming that its tensors follow. If empty, their names tell.
  std::string naming{};
  /// The trainer's own description of the model, which the naming turns into config.json and back.
  Data arguments{};
  /// Set if the files do not say where their pieces lie. Each piece is then all that its file's rank has of the
  /// tensor, whose shape is that of one piece, and the naming's cuts place them.
  std::optional<Mesh> unplaced{};
  /// The folder whose other files travel with the weights, if there is one.
  Location side_folder{};
  /// Why the files cannot show that none of them is missing; empty if they can. The config must then show it.
  std::string doubt{};
};

struct Checkpoint {
  Location folder;
  std::vector<StoredFile> files;
  /// Empty if there is only a config.
  std::vector<StoredTensor> tensors;
  std::vector<SideFile> side_files;
  /// Free text by key, which is carried from format to format.
  Data metadata;
  /// Of an output whose ranks are written by processes that cannot know each other's checksums: what stands in for
  /// those in telling this job from others.
  std::optional<std::string> tag;
  /// The plan that it was written by, if the format records one.
  std::optional<Plan> plan;
  /// Files that belong to it and are not here. Only work that needs their pieces fails.
  std::vector<StoredFile> absent;
  /// For the user, when the checkpoint is copied.
  std::vector<std::string> notes;
  /// What the format changes or leaves out, as it reads or as it arranges.
  Account account;
  /// By name, the tensors that lie in a nested state.
  std::map<std::string, StateEntry> entries;
  /// Not set if the tensors are already as the model's library loads them.
  std::optional<Provenance> provenance;
};

/// Where a side file is, unless it is a literal.
inline Location path_of(const Checkpoint& checkpoint, const SideFile& side) {
  return side.source.empty() ? checkpoint.folder / side.name : side.source;
}

class SHARDWRIGHT_API Format : public Extension {
 public:
  static constexpr std::string_view category = "format";

  /// Puts `bytes` at `offset_bytes` of the file `name`, which need not be among the checkpoint's files.
  using Emit = std::function<void(const std::string& name, std::int64_t offset_bytes, std::string_view bytes)>;

  ~Format() override;

  /// How sure it is that a folder or file is its own: 0 for not at all, 1 for a guess from file endings,
  /// 2 for a file that only this format has. The surest format reads it.
  virtual int recognise(const Location& path) const;
  /// Reads and checks the headers. It lists the files that it reads or that describe them; the host accounts for the
  /// rest of the folder (docs/files.md).
  virtual Checkpoint read(const Location& path) const;

  /// Fills in `output.files` and `output.tensors` (in the plan's order); the metadata, entries, provenance and side
  /// files are already there.
  /// The plan's mesh has one rank for each set of weights: no dp and no cp.
  /// `options` is the job's [output] table. A format that cannot be written leaves this as it is, to throw.
  virtual void arrange(const Plan& plan, const Data& options, Checkpoint& output) const;
  /// Emits all that is not tensor data: headers, then any index. The checksums are now filled in.
  virtual void describe(const Plan& plan, const Checkpoint& output, const Emit& emit) const;

  /// The naming by which tensors are renamed, fused and cut before arrange() sees them. Empty for none.
  virtual std::string naming() const;
  /// Whether optimizer state and the like are written too.
  virtual bool holds_training_state() const;

 private:
  /// A format that can only read this machine's files overrides these two, in place of those that take a Location.
  virtual int recognise(const std::filesystem::path& path) const;
  virtual Checkpoint read(const std::filesystem::path& path) const;
};

}  // namespace shardwright
