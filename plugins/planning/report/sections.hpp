// The sections that the reports of several commands share.
#pragma once

#include <shardwright/data.hpp>

#include "pipeline/simulator.hpp"
#include "report/page.hpp"

namespace shardwright::report {

/// These take what `plan --json` prints.
void add_tensor_cuts(Page& page, const Data& plan);
std::string plan_page(const std::string& title, const Data& plan);

/// `micro_batches` is the real count, of which the graph may have fewer.
void add_timeline(Page& page, const pipeline::TaskGraph& graph, const pipeline::Timeline& timeline, double limit_mb,
                  std::int64_t micro_batches);

}  // namespace shardwright::report
