// Reading through a view only rewrites pieces, and writing through one is a Source.
#pragma once

#include <map>
#include <memory>
#include <shardwright/format.hpp>
#include <shardwright/source.hpp>
#include <shardwright/view.hpp>

#include "checkpoint/namings/patched.hpp"

namespace shardwright {

/// The pieces of the logical tensor, in the same files. The view is not turned.
std::vector<Piece> pieces_through(const View& view, const StoredTensor& stored);

/// The values of the logical tensor, from those of a stored one of this shape.
std::shared_ptr<const Source> source_through(const View& view, const Shape& stored_shape, DType dtype,
                                             std::shared_ptr<const Source> stored);
/// The values of a composite, from those of its parts.
std::shared_ptr<const Source> source_from(const Composite& composite, DType dtype,
                                          const std::vector<std::shared_ptr<const Source>>& parts);

/// A matrix transposed, or each of a stack.
std::shared_ptr<const Source> turned(DType dtype, std::shared_ptr<const Source> source);

/// A stored tensor made from logical ones. Rows that none of them fills are zero.
class ViewedSource final : public PatchedSource {
 public:
  explicit ViewedSource(DType dtype) : dtype_(dtype) {}

  void add(View view, std::shared_ptr<const Source> source);

  void read(const Region& region, std::span<std::byte> out) const override;
  void expect(const Region& region, ReadPlan& plan) const override;
  std::vector<std::string> remarks() const override;
  Patches patches(const Shape& shape) const override;

 private:
  struct Part {
    View view;
    std::shared_ptr<const Source> source;
  };

  void read_place(Shape& place, const Region& region, std::span<std::byte> out) const;
  void read_rows(const Part& part, const Segment& rows, Region logical, std::span<std::byte> out) const;
  void expect_place(Shape& place, const Region& region, ReadPlan& plan) const;
  void expect_rows(const Shape& place, Range stored, Region logical, ReadPlan& plan) const;

  DType dtype_;
  std::map<Shape, std::vector<Part>> parts_;
};

}  // namespace shardwright
