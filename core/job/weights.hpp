// Feeding an executor from a checkpoint.
#pragma once

#include <mutex>
#include <set>

#include "execute/executor.hpp"
#include "job/input.hpp"

namespace shardwright {

/// If the plan is the one that the checkpoint was written by, each rank reads its own file and no other.
class Weights {
 public:
  /// With `looks_for_nan`, weights that are not finite are recorded.
  Weights(const Input& input, const Plan& plan, Work& work, bool looks_for_nan = false);

  /// Valid while this lives.
  WeightReader reader();
  /// A rank's region of a weight, in the weight's own dtype.
  void read_stored(const Parameter& parameter, std::int64_t rank, const Region& region, std::span<std::byte> out) const;
  /// Names what that will read.
  void expect(const Parameter& parameter, std::int64_t rank, const Region& region, ReadPlan& plan) const;
  /// The name and the rank of each weight that was not finite.
  const std::set<std::pair<std::string, std::int64_t>>& non_finite() const { return non_finite_; }
  /// Throws unless the files are still the same. Each read has verified its own checksums.
  void finish() const;

 private:
  /// Null unless each rank reads its own file.
  const StoredSource* direct_source(const Parameter& parameter) const;
  void read(const Parameter& parameter, std::int64_t rank, const Region& region, std::span<std::byte> out);

  const Input& input_;
  Mesh mesh_;
  Work& work_;
  bool looks_for_nan_;
  bool is_stored_layout_;
  std::mutex mutex_;
  std::set<std::pair<std::string, std::int64_t>> non_finite_;
};

}  // namespace shardwright
