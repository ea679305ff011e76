// Reading and writing safetensors headers.
#pragma once

#include <filesystem>
#include <shardwright/safetensors.hpp>
#include <string>
#include <vector>

namespace shardwright::safetensors {

inline constexpr std::int64_t max_metadata_keys = 10'000;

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
Header read_header(const std::filesystem::path& path);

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

/// The header's JSON, padded with spaces so that the data starts at a round offset.
std::string header_text(const std::vector<Slot>& slots, const Data& metadata);

/// Sets the offsets of all pieces and the sizes of all files. The pieces know their files already.
/// The metadata may change afterwards, as long as its size does not.
void place_pieces(Checkpoint& output, const std::function<Data(std::size_t file, const std::vector<Slot>&)>& metadata);

/// What starts the file: the length, then the text.
std::string with_length(const std::string& text);

}  // namespace shardwright::safetensors
