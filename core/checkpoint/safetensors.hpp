// Reading and writing safetensors headers.
#pragma once

#include <shardwright/safetensors.hpp>
#include <shardwright/storage.hpp>
#include <string>
#include <vector>

#include "checkpoint/json_text.hpp"

namespace shardwright::safetensors {

/// A file starts with the size of its header, in this many bytes.
inline constexpr std::int64_t length_bytes = 8;
inline constexpr std::string_view metadata_key = "__metadata__";
/// How the headers that are written here start.
inline constexpr std::string_view opening = R"({"__metadata__":)";

struct Entry {
  std::string name;
  DType dtype = DType::f32;
  Shape shape;
  /// From the start of the file.
  std::int64_t offset_bytes = 0;
};

struct Header {
  std::vector<Entry> entries;
  Data metadata;
  /// The JSON as stored.
  std::string text;
  std::int64_t file_bytes = 0;
};

/// The size of a file's JSON. Throws unless the file holds that much.
std::int64_t read_length(const Location& path, const ReadableFile& file);
/// Throws unless the tensors fill the rest of the file exactly.
Header read_header(const Location& path, const AwaitTurn& await_turn = {});

DType dtype_from(const Data& name);
Shape shape_from(const Data& sizes);

/// A piece on its way into a file.
struct Slot {
  const StoredTensor* tensor;
  const Piece* piece;
  /// A file's pieces lie far apart in memory, so what each pass over them needs is repeated here.
  std::string_view name{};
  std::uint64_t checksum = 0;
  std::int64_t size_bytes = 0;
  /// The same for pieces that share their region and dtype. It counts up from 0, in the order of the tensors.
  std::size_t kind = 0;
};

/// A file's pieces, in stored order: those whose size is a multiple of the largest power of two come first. That aligns
/// every element, and lets the kernel take writes in large folios, a third faster.
using Slots = std::vector<Slot>;
/// How far a loop over them asks ahead for what they point to.
inline constexpr std::size_t prefetched_slots = 16;

/// The part of an entry between its name and its offsets.
void write_dtype_and_shape(DType dtype, const Region& region, JsonText& text);

/// Writes all that comes before the data in a file, or only measures it. It holds little of a long text.
class HeaderText {
 public:
  /// Is given each stretch, and its offset in the file.
  using Put = std::function<void(std::int64_t, std::string_view)>;

  /// Without `put` it measures. Names need not be examined if `are_names_plain`.
  HeaderText(Put put, bool are_names_plain);

  /// Where the JSON of the table of metadata goes, before finish() is called.
  JsonText& metadata() { return text_; }

  /// Calls `write` with each slot's name, as it stands within `depth` JSON strings, the text that `write_kind` has
  /// given for the first slot of its kind, and the slot.
  template <class WriteKind, class Write>
  void for_each(const Slots& slots, int depth, WriteKind write_kind, Write write) {
    std::vector<std::optional<std::string>> kinds;
    std::array<std::string, 2> spare;
    for (std::size_t s = 0; s < slots.size(); ++s) {
      const Slot& slot = slots[s];
      if (put_) __builtin_prefetch(slots[std::min(s + prefetched_slots, slots.size() - 1)].name.data());
      if (slot.kind >= kinds.size()) kinds.resize(slot.kind + 1);
      if (!kinds[slot.kind]) {
        JsonText text;
        write_kind(slot, text);
        kinds[slot.kind] = text.text();
      }
      std::string_view name = slot.name;
      for (int level = 0; level < depth && !are_names_plain_; ++level) name = escaped(name, spare.at(level));
      write(name, *kinds[slot.kind], slot);
      if (text_.text().size() >= stretch_bytes) spill(stretch_bytes);
    }
  }

  /// Adds the entries, and the spaces that make the data start at a round offset, which it returns. The text's
  /// checksum goes over its zeros at `seal_at`.
  std::int64_t finish(const Slots& slots, std::optional<std::size_t> seal_at = {});

 private:
  static constexpr std::size_t stretch_bytes = 256 << 10;

  void spill(std::size_t bytes);

  Put put_;
  bool are_names_plain_;
  JsonText text_;
  /// The first stretch is put last, since it holds the length and the seal.
  std::string start_;
  std::int64_t spilled_bytes_ = 0;
  std::uint64_t checksum_ = 0;
};

/// Writes a file's header, and returns what HeaderText::finish() does. Several threads call it at once.
using WriteHeader = std::function<std::int64_t(std::size_t file, const Slots&, HeaderText&)>;

/// Sets the offsets of all pieces and the sizes of all files. The pieces know their files already.
void place_pieces(Checkpoint& output, const WriteHeader& write);
void emit_headers(const Checkpoint& output, const WriteHeader& write, const Format::Emit& emit);

}  // namespace shardwright::safetensors
