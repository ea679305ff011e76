// Which cell of a pipeline each part of a model is in.
#pragma once

#include <map>
#include <shardwright/module.hpp>
#include <string>
#include <vector>

namespace shardwright {

inline constexpr std::int64_t every_cell = -1;

/// By path: the blocks, and what the family runs outside them. That goes with the block before it; in the first cell if
/// there is none, and in the last if none follows. Towers are in the first. Whatever lies below none of these paths is
/// in every cell.
std::map<std::string, std::int64_t> cells_of(const Module& root, const std::vector<std::vector<std::string>>& cells);

}  // namespace shardwright
