// Going through the bands of many tensors on all threads, with their bytes fetched ahead where a storage gains by it.
#pragma once

#include <functional>
#include <shardwright/source.hpp>
#include <shardwright/values.hpp>
#include <shardwright/work.hpp>
#include <string>
#include <vector>

namespace shardwright {

struct BandWork {
  /// As the progress names it.
  std::string task;
  /// Calls Source::expect() for all that `visit` will read.
  std::function<void(std::size_t tensor, const Region& band, ReadPlan& plan)> expect;
  std::function<void(std::size_t tensor, const Region& band, std::size_t thread)> visit;
  /// Keeps the threads close together, so that an output fills from its start. Else each may take a stretch of its own.
  bool is_in_order = false;
};

/// Visits every band of every tensor, and reports progress.
void for_each_band(const std::vector<Bands>& tensors, const BandWork& what, Work& work);

}  // namespace shardwright
