// Least squares, by Eigen, which only this file's source includes.
#pragma once

#include <vector>

namespace shardwright::pipeline {

using Column = std::vector<double>;

/// Whether none of the columns is a mix of the others.
bool are_independent(const std::vector<Column>& columns);
/// The weights of the mix of independent columns that comes closest to `target`.
std::vector<double> least_squares(const std::vector<Column>& columns, const Column& target);

}  // namespace shardwright::pipeline
