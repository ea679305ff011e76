// Matrix products, by OpenBLAS.
#pragma once

#include <cblas.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <shardwright/error.hpp>

namespace shardwright::ops {

/// Row-major, with `stride` elements from one stored row to the next.
struct Matrix {
  const float* data;
  std::int64_t stride;
  bool transposed = false;

  Matrix flipped() const { return {data, stride, !transposed}; }
  Matrix from_column(std::int64_t column) const {
    return {data + (transposed ? column * stride : column), stride, transposed};
  }
};

/// c [m, n] = scale × a [m, k] × b [k, n], added to c if `accumulates`.
inline void multiply(std::int64_t m, std::int64_t n, std::int64_t k, Matrix a, Matrix b, float* c,
                     std::int64_t c_stride, float scale = 1, bool accumulates = false) {
  // The host deals out the threads. OpenBLAS's own would only compete with them.
  [[maybe_unused]] static const bool single_threaded = (openblas_set_num_threads(1), true);
  const auto narrow = [](std::int64_t size) {
    if (size > std::numeric_limits<blasint>::max()) throw Error("a matrix is too large for OpenBLAS");
    return static_cast<blasint>(size);
  };
  if (m == 0 || n == 0) return;
  // Clearing here also keeps old NaNs out: some BLAS kernels multiply by a beta of 0 instead of storing.
  if (!accumulates && (k == 0 || m == 1)) {
    for (std::int64_t row = 0; row < m; ++row) std::fill_n(c + row * c_stride, n, 0.0F);
  }
  if (k == 0) return;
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
