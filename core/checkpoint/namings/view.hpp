// Where a logical tensor lies in a stored one. Fusing, interleaving, stacking, padding, rotary order and transposing
// are all views. Reading through one only rewrites pieces, and writing through one is a Source.
#pragma once

#include <map>
#include <memory>
#include <shardwright/format.hpp>
#include <shardwright/source.hpp>

namespace shardwright {

/// The logical rows from `logical` on are the stored rows `stored`, `stored + step`, and so on.
struct Segment {
  std::int64_t logical;
  std::int64_t stored;
  std::int64_t size;
  std::int64_t step = 1;
};

struct View {
  std::string name;
  /// Its index along the stored tensor's first dims, such as the layer. The rows are the dim after those.
  Shape place;
  std::vector<Segment> rows;
  /// Before it is transposed.
  Shape shape;
  /// The logical tensor is a matrix whose columns are these rows.
  bool is_transposed = false;

  Shape logical_shape() const;
};

/// The pieces of the logical tensor, in the same files.
std::vector<Piece> pieces_through(const View& view, const StoredTensor& stored);

/// A stored tensor made from logical ones. Rows that none of them fills are zero.
class ViewedSource final : public Source {
 public:
  explicit ViewedSource(DType dtype) : dtype_(dtype) {}

  void add(View view, std::shared_ptr<const Source> source);

  void read(const Region& region, std::span<std::byte> out) const override;
  std::vector<std::string> remarks() const override;

 private:
  struct Part {
    View view;
    std::shared_ptr<const Source> source;
  };

  void read_place(Shape& place, const Region& region, std::span<std::byte> out) const;
  void read_rows(const Part& part, const Segment& rows, Region logical, std::span<std::byte> out) const;

  DType dtype_;
  std::map<Shape, std::vector<Part>> parts_;
};

}  // namespace shardwright
