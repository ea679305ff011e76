// Where one tensor lies in another. Fusing, interleaving, stacking, padding, rotary order and transposing are all
// views.
#pragma once

#include <cstdint>
#include <shardwright/dtype.hpp>
#include <shardwright/region.hpp>
#include <string>
#include <vector>

namespace shardwright {

/// The logical rows from `logical` on are the stored rows `stored`, `stored + step`, and so on.
struct Segment {
  std::int64_t logical;
  std::int64_t stored;
  std::int64_t size;
  std::int64_t step = 1;

  bool operator==(const Segment&) const = default;
};

struct View {
  /// The logical tensor's.
  std::string name;
  /// Its index along the stored tensor's first dims, such as the layer. The rows are the dim after those.
  Shape place;
  std::vector<Segment> rows;
  /// Before it is transposed.
  Shape shape;
  /// The logical tensor is a matrix whose columns are these rows.
  bool is_transposed = false;
  /// What lies at `place` is a matrix, and is transposed first: `rows` count its columns. A stack of experts that is
  /// [experts, in, out] has such parts, each [out, in].
  bool is_turned = false;

  Shape logical_shape() const { return is_transposed ? Shape(shape.rbegin(), shape.rend()) : shape; }

  bool operator==(const View&) const = default;
};

/// A logical tensor that is all of a stored one.
inline View whole_view(std::string name, const Shape& shape) {
  return {std::move(name), {}, {{0, 0, shape.empty() ? 1 : shape.front()}}, shape};
}

/// A tensor, and the logical ones that it is made of: the projections in a stack of experts, say.
struct Composite {
  std::string name;
  DType dtype = DType::f32;
  Shape shape;
  std::vector<View> parts;
};

/// One way to store a model's logical tensors. Those have the same names in every arrangement of one model.
using Arrangement = std::vector<Composite>;

/// Where a stored tensor's values are while its library holds the model in memory.
struct InMemory {
  struct Part {
    /// One logical tensor: in the stored tensor, and in the library's, which has this name and shape.
    View stored;
    View held;
    std::string name;
    Shape shape;
    /// Its name where the library saves it as a tensor of its own; else empty.
    std::string saved_name{};
  };

  std::vector<Part> parts;
};

}  // namespace shardwright
