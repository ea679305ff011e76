// Matrix products, with batch dims that broadcast.
#include "blas.hpp"
#include "partial.hpp"
#include "shapes.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::ops;

/// One operand's local shape, as a batch of matrices. A vector counts as one row, or one column.
struct Batch {
  Shape leading;
  std::int64_t rows = 1;
  std::int64_t columns = 1;
  bool transposed;

  Batch(Shape shape, bool is_transposed, bool vector_is_row) : leading(std::move(shape)), transposed(is_transposed) {
    if (leading.size() == 1) leading.insert(vector_is_row ? leading.begin() : leading.end(), 1);
    columns = leading.back();
    rows = leading[leading.size() - 2];
    leading.resize(leading.size() - 2);
  }

  Matrix at(const Array& array, std::int64_t offset) const {
    return {array.floats().data() + offset, columns, transposed};
  }
};

/// The sizes of x [m, k] times y [k, n], and where each product's operands lie.
struct Products {
  Batch x;
  Batch y;
  Shape leading;
  std::int64_t m;
  std::int64_t k;
  std::int64_t n;

  Products(const Kernel& kernel, const Shape& result)
      : x(kernel.inputs[0].shape, kernel.attributes.flag("trans_x"), true),
        y(kernel.inputs[1].shape, kernel.attributes.flag("trans_y"), false),
        leading(result.begin(), result.begin() + std::max(std::ssize(x.leading), std::ssize(y.leading))),
        m(x.transposed ? x.columns : x.rows),
        k(x.transposed ? x.rows : x.columns),
        n(y.transposed ? y.rows : y.columns) {
    // Against one matrix, a batch is just more rows.
    if (y.leading.empty() && !x.transposed) {
      m = x.rows *= count(leading);
      leading = x.leading = {};
    }
  }

  std::int64_t offset(const Batch& operand, std::int64_t product) const {
    return broadcast_offset(product, leading, operand.leading) * operand.rows * operand.columns;
  }
};

void multiply_shared(const Kernel& kernel, std::int64_t rows, const Products& p, Matrix x, Matrix y, float* out) {
  const auto columns = [&](Range share) {
    multiply(rows, share.size(), p.k, x, y.from_column(share.begin), out + share.begin, p.n);
  };
  if (rows * p.n * p.k < 65536) return columns({0, p.n});
  kernel.parallel(p.n, columns);
}

/// Each expert's matrix meets all the tokens, and most are not routed to it. Only the other rows are multiplied.
/// Returns false, having done nothing, if no row is empty.
bool multiply_filled(const Kernel& kernel, const Products& p, Matrix x, Matrix y, float* out) {
  Shape filled;
  for (std::int64_t row = 0; row < p.m; ++row) {
    const float* values = x.data + row * x.stride;
    if (std::any_of(values, values + p.k, [](float value) { return value != 0; })) filled.push_back(row);
  }
  const std::int64_t rows = std::ssize(filled);
  if (rows == p.m) return false;
  std::vector<float> in(static_cast<std::size_t>(rows * p.k));
  std::vector<float> results(static_cast<std::size_t>(rows * p.n));
  for (std::int64_t r = 0; r < rows; ++r) std::copy_n(x.data + filled[r] * x.stride, p.k, in.data() + r * p.k);
  multiply_shared(kernel, rows, p, {in.data(), p.k}, y, results.data());
  std::fill_n(out, p.m * p.n, 0.0F);
  for (std::int64_t r = 0; r < rows; ++r) std::copy_n(results.data() + r * p.n, p.n, out + filled[r] * p.n);
  return true;
}

class Matmul final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    require(inputs.size() == 2, "it takes two inputs");
    const bool x_is_vector = inputs[0].size() == 1;
    const bool y_is_vector = inputs[1].size() == 1;
    const bool trans_x = attributes.flag("trans_x");
    const bool trans_y = attributes.flag("trans_y");
    require(!(x_is_vector && trans_x) && !(y_is_vector && trans_y), "a vector cannot be transposed");
    std::string rule = x_is_vector ? "k," : trans_x ? "...km," : "...mk,";
    rule += y_is_vector ? "k->..." : trans_y ? "...nk->..." : "...kn->...";
    return factors(rule + (x_is_vector ? "" : "m") + (y_is_vector ? "" : "n"), inputs);
  }

  Inference infer(const Request& request) const override {
    return request.attributes.flag("keeps_partial") ? keeping_partial(Op::infer(request), request, 0)
                                                    : Op::infer(request);
  }

  void compute(const Kernel& kernel) const override {
    const Products p(kernel, kernel.outputs[0].shape);
    for (std::int64_t i = 0; i < count(p.leading); ++i) {
      const Matrix x = p.x.at(kernel.inputs[0], p.offset(p.x, i));
      const Matrix y = p.y.at(kernel.inputs[1], p.offset(p.y, i));
      float* out = kernel.outputs[0].floats().data() + i * p.m * p.n;
      if (p.y.leading.empty() || x.transposed || !multiply_filled(kernel, p, x, y, out))
        multiply_shared(kernel, p.m, p, x, y, out);
    }
  }

  bool gradient(const Kernel& kernel) const override {
    const Products p(kernel, kernel.inputs[2].shape);
    for (const Array& output : kernel.outputs) std::ranges::fill(output.floats(), 0.0F);
    for (std::int64_t i = 0; i < count(p.leading); ++i) {
      const Matrix x = p.x.at(kernel.inputs[0], p.offset(p.x, i));
      const Matrix y = p.y.at(kernel.inputs[1], p.offset(p.y, i));
      const Matrix incoming{kernel.inputs[2].floats().data() + i * p.m * p.n, p.n};
      float* dx = kernel.outputs[0].floats().data() + p.offset(p.x, i);
      float* dy = kernel.outputs[1].floats().data() + p.offset(p.y, i);
      x.transposed ? multiply(p.k, p.m, p.n, y, incoming.flipped(), dx, p.m, 1, true)
                   : multiply(p.m, p.k, p.n, incoming, y.flipped(), dx, p.k, 1, true);
      y.transposed ? multiply(p.n, p.k, p.m, incoming.flipped(), x, dy, p.k, 1, true)
                   : multiply(p.k, p.n, p.m, x.flipped(), incoming, dy, p.n, 1, true);
    }
    return true;
  }

  Cost cost(const Kernel& kernel) const override {
    const Products p(kernel, kernel.outputs[0].shape);
    Cost cost = Op::cost(kernel);
    cost.flops = 2 * static_cast<double>(count(kernel.outputs[0].shape)) * static_cast<double>(p.k);
    return cost;
  }

  Example example(const Pick& pick) const override {
    const Shape leading = random_shape(pick, 0, 2);
    const std::int64_t k = pick(1, 8);
    Example example;
    for (const bool is_x : {true, false}) {
      const std::int64_t form = pick(0, 4);
      const bool transposed = form >= 3;
      Shape shape = form == 0 ? Shape{} : random_broadcast(pick, leading);
      shape.push_back(k);
      if (form > 0) shape.insert(is_x == transposed ? shape.end() : shape.end() - 1, pick(1, 6));
      example.inputs.push_back(shape);
      example.attributes.set(is_x ? "trans_x" : "trans_y", transposed);
    }
    return example;
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("matmul", registry) { registry.add<Matmul>("matmul"); }
