#include "checkpoint/namings/row_shapes.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "base/buffer.hpp"
#include "transfer/runs.hpp"

namespace shardwright {
namespace {

class FlatSource final : public Source {
 public:
  explicit FlatSource(StateDict::Tensor tensor) : tensor_(std::move(tensor)) {}

  void read(const Region& region, std::span<std::byte> out) const override {
    if (out.empty()) return;
    const Region rows = rows_of(region);
    Buffer buffer;
    const std::span<std::byte> values = buffer.take(bytes_of(tensor_.dtype, count(rows)));
    tensor_.source->read(rows, values);
    copy_region(region, tensor_.dtype, {region.front(), {{0, count(rows) / count(region.front())}}}, values, region,
                out);
  }

  void expect(const Region& region, ReadPlan& plan) const override { tensor_.source->expect(rows_of(region), plan); }
  std::vector<std::string> remarks() const override { return tensor_.source->remarks(); }

 private:
  Region rows_of(const Region& region) const {
    Region rows = whole(tensor_.shape);
    rows.front() = region.front();
    return rows;
  }

  StateDict::Tensor tensor_;
};

/// Calls `visit` with each tensor that the table names, and the shape of its rows.
template <class Tensor, class Visit>
void for_each_shaped(const Convention& convention, std::vector<Tensor>& tensors, const Visit& visit) {
  for (const auto& [names, sizes] : convention["row_shapes"].as_table()) {
    const std::vector<NamePattern> patterns = NamePattern::all_in(names);
    for (Tensor& tensor : tensors) {
      const auto fits = [&](const NamePattern& pattern) { return pattern.match(tensor.name).has_value(); };
      if (!tensor.shape.empty() && std::ranges::any_of(patterns, fits))
        visit(tensor, convention.compute(sizes).as_ints());
    }
  }
}

}  // namespace

void shape_rows(const Convention& convention, Checkpoint& checkpoint) {
  for_each_shaped(convention, checkpoint.tensors, [](StoredTensor& tensor, const Shape& row) {
    if (tensor.shape.size() != 2 || tensor.shape[1] != count(row) ||
        std::ranges::any_of(row, [](auto n) { return n <= 0; })) {
      throw Error(
          fmt::format("{} has the shape {}, which does not fit the config", tensor.name, bracketed(tensor.shape)),
          {.cause = fmt::format("each row should hold {}", bracketed(row)),
           .works = "the config that belongs to these weights"});
    }
    const Region inner = whole(row);
    for (Piece& piece : tensor.pieces) {
      if (count(piece.region[1]) != tensor.shape[1])
        throw Error(fmt::format("{} is cut within its rows", tensor.name), {.works = "--names stored"});
      piece.region.resize(1);
      for (const Ranges& ranges : inner) piece.region.push_back(ranges);
      if (piece.strides.empty()) continue;
      const std::int64_t step = piece.strides[1];
      piece.strides.resize(1);
      for (const std::int64_t stride : dense_strides(inner)) piece.strides.push_back(stride * step);
    }
    tensor.shape.resize(1);
    tensor.shape.insert(tensor.shape.end(), row.begin(), row.end());
  });
}

void flatten_rows(const Convention& convention, StateDict& logical) {
  for_each_shaped(convention, logical.tensors, [](StateDict::Tensor& tensor, const Shape& /*row*/) {
    tensor.source = std::make_shared<const FlatSource>(tensor);
    tensor.shape = {tensor.shape.front(), count(Shape(tensor.shape.begin() + 1, tensor.shape.end()))};
  });
}

}  // namespace shardwright
