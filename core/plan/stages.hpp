// Dealing blocks over the cells of a pipeline.
#pragma once

#include <shardwright/module.hpp>
#include <string>
#include <vector>

namespace shardwright {

/// The paths of the model's blocks, in running order.
std::vector<std::string> blocks_of(const Module& root);

/// Shares the blocks among pp × vpp cells: evenly, or as the job's [pipeline] table says.
/// A stage plan adds `places` to that table: where in the result each cell goes, for a schedule such as a V that does
/// not loop over the stages. The result is then not in running order, and ends with an empty cell on the tail's stage.
std::vector<std::vector<std::string>> deal_blocks(const std::vector<std::string>& blocks, std::int64_t pp,
                                                  std::int64_t vpp, const Data& pipeline);

/// Sets Module::cell. A module that the family runs outside the blocks goes with the block before it; in the
/// first cell if there is none, and in the last if none follows. Whatever else is outside is in every cell.
void assign_cells(Module& root, const std::vector<std::vector<std::string>>& cells);

}  // namespace shardwright
