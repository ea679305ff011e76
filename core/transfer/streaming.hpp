// Going through the bands of many tensors on all threads, with their bytes fetched ahead where a storage gains by it.
#pragma once

#include <functional>
#include <limits>
#include <shardwright/source.hpp>
#include <shardwright/values.hpp>
#include <shardwright/work.hpp>
#include <string>
#include <vector>

namespace shardwright {

struct BandWork {
  /// As the progress names it. With none, the progress of an outer task stays as it is.
  std::string task;
  /// Calls Source::expect() for all that `visit` will read.
  std::function<void(std::size_t tensor, const Region& band, ReadPlan& plan)> expect;
  std::function<void(std::size_t tensor, const Region& band, std::size_t thread)> visit;
  /// Keeps the threads close together, so that an output fills from its start. Else each may take a stretch of its own.
  bool is_in_order = false;
  /// Less than the storage would keep in flight, for one of several loops that run at once.
  std::int64_t most_ahead_bytes = std::numeric_limits<std::int64_t>::max();
};

/// Visits every band of every tensor, and reports progress.
void for_each_band(const std::vector<Bands>& tensors, const BandWork& what, Work& work);

/// Whether the loop that this thread is in has fetched all that `expect` names.
bool is_fetched(const std::function<void(ReadPlan&)>& expect);

/// A band of a region's own shape.
struct RegionPart {
  /// In the indices of the tensor.
  Region region;
  /// Where its values lie among the region's.
  Range bytes;
};
RegionPart part_at(const Region& region, DType dtype, const Region& band);

/// A pass of its own through a region, band by band on this thread, which may be in the middle of for_each_band().
void scan_region(const Region& region, DType dtype, const std::function<void(const Region&, ReadPlan&)>& expect,
                 const std::function<void(const RegionPart&)>& visit);

}  // namespace shardwright
