// The only code that is linked with OpenBLAS. The first product loads it.
#include "blas.hpp"

#include <cblas.h>

#include <algorithm>
#include <limits>
#include <shardwright/error.hpp>

#include "blas_room.hpp"

namespace shardwright::ops {
namespace {

/// Adds one row of a product to `c`. It is slower than OpenBLAS, but needs no memory.
void add_product_row(std::int64_t row, std::int64_t n, std::int64_t k, Matrix a, Matrix b, float* c, float scale) {
  if (!b.transposed) {
    for (std::int64_t inner = 0; inner < k; ++inner) {
      const float factor = scale * a.at(row, inner);
      for (std::int64_t column = 0; column < n; ++column) c[column] += factor * b.data[inner * b.stride + column];
    }
    return;
  }
  for (std::int64_t column = 0; column < n; ++column) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (std::int64_t inner = 0; inner < k; ++inner) sum += a.at(row, inner) * b.data[column * b.stride + inner];
    c[column] += scale * sum;
  }
}

}  // namespace

void shardwright_multiply(std::int64_t m, std::int64_t n, std::int64_t k, Matrix a, Matrix b, float* c,
                          std::int64_t c_stride, float scale, bool accumulates) {
  // The host deals out the threads. OpenBLAS's own would only compete with them.
  [[maybe_unused]] static const bool single_threaded = (openblas_set_num_threads(1), true);
  const auto narrow = [](std::int64_t size) {
    if (size > std::numeric_limits<blasint>::max()) throw Error("a matrix is too large for OpenBLAS");
    return static_cast<blasint>(size);
  };
  if (m == 0 || n == 0) return;
  const BlasTurn turn;
  const bool is_plain = k == 0 || !turn.has_room();
  // Clearing here also keeps old NaNs out: some BLAS kernels multiply by a beta of 0 instead of storing.
  if (!accumulates && (is_plain || m == 1)) {
    for (std::int64_t row = 0; row < m; ++row) std::fill_n(c + row * c_stride, n, 0.0F);
  }
  if (is_plain) {
    for (std::int64_t row = 0; row < m; ++row) add_product_row(row, n, k, a, b, c + row * c_stride, scale);
    return;
  }
  if (m == 1) {
    cblas_sgemv(CblasRowMajor, b.transposed ? CblasNoTrans : CblasTrans, narrow(b.transposed ? n : k),
                narrow(b.transposed ? k : n), scale, b.data, narrow(b.stride), a.data,
                a.transposed ? narrow(a.stride) : 1, 1, c, 1);
    return;
  }
  cblas_sgemm(CblasRowMajor, a.transposed ? CblasTrans : CblasNoTrans, b.transposed ? CblasTrans : CblasNoTrans,
              narrow(m), narrow(n), narrow(k), scale, a.data, narrow(a.stride), b.data, narrow(b.stride),
              accumulates ? 1 : 0, c, narrow(c_stride));
}

}  // namespace shardwright::ops
