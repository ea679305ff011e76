// Matrix products, by OpenBLAS.
#pragma once

#include <cstdint>
#include <shardwright/lazy.hpp>

namespace shardwright::ops {

/// Row-major, with `stride` elements from one stored row to the next.
struct Matrix {
  const float* data;
  std::int64_t stride;
  bool transposed = false;

  float at(std::int64_t row, std::int64_t column) const {
    return transposed ? data[column * stride + row] : data[row * stride + column];
  }
  Matrix flipped() const { return {data, stride, !transposed}; }
  Matrix from_column(std::int64_t column) const {
    return {data + (transposed ? column * stride : column), stride, transposed};
  }
};

extern "C" SHARDWRIGHT_API void shardwright_multiply(std::int64_t m, std::int64_t n, std::int64_t k, Matrix a, Matrix b,
                                                     float* c, std::int64_t c_stride, float scale, bool accumulates);

/// c [m, n] = scale × a [m, k] × b [k, n], added to c if `accumulates`.
inline void multiply(std::int64_t m, std::int64_t n, std::int64_t k, Matrix a, Matrix b, float* c,
                     std::int64_t c_stride, float scale = 1, bool accumulates = false) {
  static auto& loaded = lazy_function<decltype(shardwright_multiply)>("blas", "shardwright_multiply");
  loaded(m, n, k, a, b, c, c_stride, scale, accumulates);
}

}  // namespace shardwright::ops
