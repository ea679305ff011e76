#include "pipeline/least_squares.hpp"

// The problems are small, and so the answers are the same on every processor.
#define EIGEN_DONT_VECTORIZE
#include <Eigen/QR>

namespace shardwright::pipeline {
namespace {

using Vector = Eigen::Map<const Eigen::VectorXd>;

Eigen::ColPivHouseholderQR<Eigen::MatrixXd> factorised(const std::vector<Column>& columns) {
  Eigen::MatrixXd matrix(columns.front().size(), columns.size());
  for (Eigen::Index c = 0; c < matrix.cols(); ++c) matrix.col(c) = Vector(columns[c].data(), matrix.rows());
  return matrix.colPivHouseholderQr();
}

}  // namespace

bool are_independent(const std::vector<Column>& columns) {
  // A column that depends on the others leaves only rounding.
  return !columns.front().empty() && factorised(columns).setThreshold(1e-9).isInjective();
}

std::vector<double> least_squares(const std::vector<Column>& columns, const Column& target) {
  if (columns.empty()) return {};
  const Eigen::VectorXd weights = factorised(columns).solve(Vector(target.data(), std::ssize(target)));
  return {weights.begin(), weights.end()};
}

}  // namespace shardwright::pipeline
