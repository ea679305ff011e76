// Least squares by modified Gram-Schmidt, a column at a time.
#pragma once

#include <cmath>
#include <numeric>
#include <vector>

namespace shardwright::pipeline {

class LeastSquares {
 public:
  using Vector = std::vector<double>;

  /// Leaves the column out, and says so, if those before it already span it.
  bool add(Vector column) {
    const double length = std::sqrt(dot(column, column));
    Vector parts = take_out_basis(column);
    const double rest = std::sqrt(dot(column, column));
    if (rest <= dependent_below * length) return false;
    for (double& value : column) value /= rest;
    parts.push_back(rest);
    basis_.push_back(std::move(column));
    triangle_.push_back(std::move(parts));
    return true;
  }

  Vector solve(Vector target) const {
    Vector weights = take_out_basis(target);
    for (std::size_t j = weights.size(); j-- > 0;) {
      weights[j] /= triangle_[j][j];
      for (std::size_t i = 0; i < j; ++i) weights[i] -= triangle_[j][i] * weights[j];
    }
    return weights;
  }

 private:
  /// A column that depends on the others leaves only rounding.
  static constexpr double dependent_below = 1e-9;

  static double dot(const Vector& a, const Vector& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }

  Vector take_out_basis(Vector& column) const {
    Vector parts;
    for (const Vector& unit : basis_) {
      parts.push_back(dot(unit, column));
      for (std::size_t i = 0; i < column.size(); ++i) column[i] -= parts.back() * unit[i];
    }
    return parts;
  }

  std::vector<Vector> basis_;
  std::vector<Vector> triangle_;
};

}  // namespace shardwright::pipeline
