// What torch.save writes: a zip with a pickle, and one record for each tensor's storage.
#pragma once

#include <memory>
#include <shardwright/error.hpp>
#include <shardwright/format.hpp>
#include <shardwright/location.hpp>

#include "opcodes.hpp"
#include "zip.hpp"

namespace shardwright::torch {

/// A tensor as it lies in a file: any view of a storage.
struct Tensor {
  DType dtype = DType::f32;
  Shape shape;
  /// Empty if it is dense.
  Shape strides;
  std::int64_t offset_bytes = 0;
  zip::Record storage{};

  Piece piece(CopyOnWrite<Region> region, std::size_t file) const {
    return {std::move(region), file, offset_bytes, strides};
  }
};

class Archive {
 public:
  /// The whole file, or the stretch `bytes` of it. Within side_by_side(), a large one waits for its turn.
  explicit Archive(const Location& path, std::optional<Range> bytes = {}, const AwaitTurn& await_turn = {});
  /// From a file whose caller has fetched the archive's ends. The file must outlive it.
  Archive(const Excerpts& file, Range bytes);

  std::vector<zip::Record> records() const { return directory_.records(); }
  const pickle::Value& root() const { return document_->root(); }
  /// Throws unless it is a plain tensor or parameter that stays within its storage.
  Tensor tensor(const pickle::Value& value) const;

 private:
  void read_pickle(const Excerpts& file, const AwaitTurn& await_turn);

  std::unique_ptr<Excerpts> fetched_;
  zip::Directory directory_;
  std::unique_ptr<pickle::Document> document_;
};

/// Whether a value is a tensor of any kind, readable or not.
bool is_tensor(const pickle::Value& value);
/// Whether the attributes that were set on a plain tensor hold further tensors, as a quantised weight's scales may.
bool has_tensor_attributes(const pickle::Value& tensor);
/// From a global such as torch.bfloat16.
DType dtype_from(const pickle::Value& global);
opcodes::Code dtype_code(DType dtype);

/// Returns `read()`. An error in it is given the name of the file that was being read.
template <class Read>
auto reading(const Location& path, Read read) {
  try {
    return read();
  } catch (const Cancelled&) {
    throw;
  } catch (const Error& problem) {
    if (std::string_view(problem.what()).starts_with("cannot read ")) throw;
    throw Error("cannot read " + path.string(), {.cause = problem.what()});
  }
}

/// Lays out an archive that starts at `start` of a file.
class ArchiveLayout {
 public:
  explicit ArchiveLayout(std::int64_t start) : zip_(start) {}

  /// Makes room for a piece, sets its offset, and returns its opcodes. The first time, when an output is arranged, this
  /// asks the host for the piece's CRC. The second time, when it is described, that CRC goes into the zip.
  opcodes::Code add(DType dtype, Piece& piece);
  /// Returns where the archive ends.
  std::int64_t finish(const opcodes::Code& root);
  void emit(const std::string& file, const Format::Emit& emit) const;
  std::array<std::int64_t, 2> first_crc_offsets() const { return zip_.first_crc_offsets(); }

 private:
  zip::Layout zip_;
  std::int64_t storages_ = 0;
};

/// The archives of single tensors. Those of like ones differ only in their CRCs, so each kind is laid out once.
class Wrappings {
 public:
  struct Wrapping {
    /// All but the values.
    std::string bytes;
    /// Where those belong, and how long they are.
    std::int64_t values_at = 0;
    std::int64_t values_bytes = 0;
    std::array<std::int64_t, 2> crcs_at{};

    std::int64_t archive_bytes() const { return std::ssize(bytes) + values_bytes; }
    std::string with_crc(std::uint64_t crc) const;
  };

  /// For an archive that starts at `start` of a file. Pieces are alike if they share their region.
  const Wrapping& of(DType dtype, const Piece& piece, std::int64_t start);

 private:
  /// Each holds its region, so that no other takes that address.
  std::map<std::tuple<const Region*, DType, std::int64_t>, std::pair<CopyOnWrite<Region>, Wrapping>> made_;
};

/// The bytes that torch.save would write for a value without tensors.
std::string saved(const opcodes::Code& value);

}  // namespace shardwright::torch
