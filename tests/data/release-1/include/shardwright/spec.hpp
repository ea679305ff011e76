// How one tensor lies on a mesh, for any sizes of the tensor and of the mesh.
#pragma once

#include <cstdint>
#include <shardwright/mesh.hpp>
#include <shardwright/region.hpp>
#include <string>
#include <vector>

namespace shardwright {

/// A stretch of a dim that is cut on its own, such as the keys in a fused QKV weight.
struct Part {
  /// Its size, as a ratio to the other parts'.
  std::int64_t share = 1;
  /// How many pieces it has that are never cut (heads, experts, groups). They are dealt out so that counts
  /// differ by at most one. With 0 the part is plain, and is cut as torch.chunk does.
  std::int64_t units = 0;
  /// If not 0, this many leaders (query heads) are dealt out instead, and a rank holds each unit (KV head)
  /// that one of its leaders uses. Ranks may then overlap.
  std::int64_t leaders = 0;
  /// What is dealt out goes in bundles of this many, such as the heads that share a quantisation group.
  /// The last bundle may be short.
  std::int64_t bundle = 1;

  auto operator<=>(const Part&) const = default;
};

/// Where a dim may be cut. It names no sizes, so it fits [heads × head size] and [heads] alike.
struct Grain {
  std::vector<Part> parts{Part{}};
  /// The parts take turns this many times: with 2, parts q and k lie as q0 k0 q1 k1.
  std::int64_t rounds = 1;

  auto operator<=>(const Grain&) const = default;
};

/// Deals a dim over the first axis, each share over the second, and so on.
struct Cut {
  std::vector<std::string> axes;
  Grain grain{};

  auto operator<=>(const Cut&) const = default;
};

enum class Reduction : std::uint8_t { sum, avg, max };

struct Spec {
  /// For each dim its cuts. Each applies to what the one before left.
  std::vector<std::vector<Cut>> dims;
  /// The axes over which the ranks' values must still be combined, and how.
  std::vector<std::string> partial{};
  Reduction reduction = Reduction::sum;

  /// Every rank holds everything.
  static Spec replicated(std::size_t dims) { return {std::vector<std::vector<Cut>>(dims)}; }

  auto operator<=>(const Spec&) const = default;
};

/// A tensor's place in a stack of like ones, such as the experts' up projections. The stack is dealt out in units,
/// and the other ranks hold nothing of the tensor.
struct SHARDWRIGHT_API Member {
  std::int64_t index = 0;
  std::int64_t count = 1;
  std::vector<std::string> axes{};

  /// The cut of the stack.
  Cut cut() const { return {axes, {{{.units = count}}}}; }
  bool is_on(const Mesh& mesh, std::int64_t rank) const;

  auto operator<=>(const Member&) const = default;
};

/// The indices of a dim of `size` that `rank` holds.
SHARDWRIGHT_API Ranges ranges_of(const std::vector<Cut>& cuts, std::int64_t size, const Mesh& mesh, std::int64_t rank);

/// A spec made concrete: the part of the tensor that `rank` holds.
SHARDWRIGHT_API Region region_of(const Spec& spec, const Shape& shape, const Mesh& mesh, std::int64_t rank);

/// Where part number `part` lies in a dim of `size`.
SHARDWRIGHT_API Ranges part_ranges(const Grain& grain, std::int64_t size, std::size_t part);

/// The axes that cut any dim.
SHARDWRIGHT_API std::vector<std::string> cut_axes(const Spec& spec);

/// Such as "[tp by 8 units, whole]".
SHARDWRIGHT_API std::string to_string(const Spec& spec);

}  // namespace shardwright
