// Ranks arranged along named axes.
#pragma once

#include <cstdint>
#include <shardwright/export.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace shardwright {

struct Axis {
  std::string name;
  std::int64_t size = 1;

  bool operator==(const Axis&) const = default;
};

/// Ranks count row-major over pp, dp, fsdp, ep, cp, any other axes in the order given, then tp.
/// An axis that the mesh lacks has size 1, so one spec serves every mesh.
class SHARDWRIGHT_API Mesh {
 public:
  static constexpr std::int64_t max_ranks = std::int64_t{1} << 20;

  Mesh() = default;
  explicit Mesh(std::vector<Axis> axes);

  const std::vector<Axis>& axes() const { return axes_; }
  bool has(std::string_view axis) const;
  std::int64_t ranks() const;
  std::int64_t size(std::string_view axis) const;
  /// The product of several axes' sizes.
  std::int64_t size(const std::vector<std::string>& axes) const;
  std::int64_t coordinate(std::int64_t rank, std::string_view axis) const;
  /// The rank that has `coordinate` along `axis`, and `rank`'s along every other.
  std::int64_t neighbour(std::int64_t rank, std::string_view axis, std::int64_t coordinate) const;

  /// Without dp and cp, which cut no weights: one rank for each file of a checkpoint.
  Mesh stored() const;
  /// The rank of stored() whose weights `rank` uses.
  std::int64_t stored_rank(std::int64_t rank) const;

  bool operator==(const Mesh&) const = default;

 private:
  std::int64_t step(std::string_view axis) const;

  std::vector<Axis> axes_;
};

/// Such as "pp 2 × tp 4".
SHARDWRIGHT_API std::string to_string(const Mesh& mesh);

}  // namespace shardwright
