// The copies that take tensors from one layout to another, as plain data for a transport of the caller's own.
#pragma once

#include <shardwright/data.hpp>
#include <shardwright/plan.hpp>
#include <string>
#include <vector>

namespace shardwright {

struct Transfer {
  /// One range for each dim, in the indices of a rank's own dense shard: what a slice of that array takes.
  using Box = std::vector<Range>;

  /// The two boxes have one shape.
  struct Copy {
    std::string tensor;
    std::int64_t source_rank = 0;
    Box source_box;
    std::int64_t target_rank = 0;
    Box target_box;

    bool operator==(const Copy&) const = default;
  };

  /// In the order of the target's tensors. Each element of each target rank is written once.
  std::vector<Copy> copies;

  bool operator==(const Transfer&) const = default;
};

/// The meshes may differ, and so may the dtypes. Where several ranks hold an element, the one that has sent the least
/// so far sends it. Throws if the source lacks a tensor of the target, or has it in another shape.
///
/// If ranks of the two share processes, `colocated` gives for each target rank the source rank beside it, or -1. What
/// that one holds is taken from it, and so need not be sent.
SHARDWRIGHT_API Transfer plan_transfer(const Plan& source, const Plan& target,
                                       const std::vector<std::int64_t>& colocated = {});

/// A list of tables with the fields of Copy. A box is a list of [begin, end].
SHARDWRIGHT_API Data to_data(const Transfer& transfer);

}  // namespace shardwright
