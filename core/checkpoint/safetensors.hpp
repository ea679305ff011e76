// Reading and writing safetensors headers.
#pragma once

#include <shardwright/safetensors.hpp>
#include <string>
#include <vector>

#include "checkpoint/json_text.hpp"

namespace shardwright::safetensors {

/// A file starts with the size of its header, in this many bytes.
inline constexpr std::int64_t length_bytes = 8;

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

/// Throws unless the tensors fill the rest of the file exactly.
Header read_header(const Location& path);

DType dtype_from(const Data& name);
Shape shape_from(const Data& sizes);

/// A piece on its way into a file.
struct Slot {
  const StoredTensor* tensor;
  std::size_t piece;
  std::int64_t size_bytes;
};

/// For each of the output's files its pieces, in stored order: those whose size is a multiple of the largest power
/// of two come first. That aligns every element, and lets the kernel take writes in large folios, a third faster.
std::vector<std::vector<Slot>> slots_by_file(const Checkpoint& output);

/// Builds the start of a file, one slot after another.
class HeaderText {
 public:
  explicit HeaderText(JsonText::Keeps keeps = JsonText::Keeps::text) : entries_(keeps) {}

  /// `name` is the tensor's, escaped.
  void add(std::string_view name, const Slot& slot);
  /// With the length before the JSON, and the spaces after it that make the data start at a round offset.
  std::int64_t size(std::int64_t metadata_bytes) const;
  /// Puts all that in `out`. `metadata` is the JSON of a table, in any number of parts.
  void write(std::initializer_list<std::string_view> metadata, std::string& out) const;
  void clear();

 private:
  JsonText entries_;
  std::int64_t data_bytes_ = 0;
};

/// All that comes before the data in a file.
std::string header_of(const std::vector<Slot>& slots, const Data& metadata);

/// Sets the offsets of all pieces and the sizes of all files. The pieces know their files already.
void place_pieces(Checkpoint& output,
                  const std::function<std::int64_t(std::size_t file, const std::vector<Slot>&)>& header_bytes);

}  // namespace shardwright::safetensors
