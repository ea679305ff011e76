#include "checkpoint/namings/shift.hpp"

#include <fmt/format.h>

#include "checkpoint/namings/numbers.hpp"
#include "checkpoint/namings/patched.hpp"

namespace shardwright {
namespace {

Numbers sums_of(const StateDict::Tensor& tensor, double addend) {
  Numbers sums = numbers_in(tensor);
  for (double& sum : sums) sum += addend;
  return sums;
}

}  // namespace

void shift_stored(const std::shared_ptr<const OpenCheckpoint>& files, double plus, DType usual, StoredTensor& tensor,
                  Account& account) {
  // Any work that needs a tensor with a gap fails, and names the missing file.
  if (tensor.pieces.empty() || coverage_of(tensor).gap) return;
  const auto sums = sums_of(
      {tensor.name, tensor.dtype, tensor.shape, std::make_shared<StoredSource>(files, tensor, ReadOptions{})}, plus);
  const DType own = tensor.dtype == DType::f64 ? usual : tensor.dtype;
  tensor.dtype = holds_exactly(own, sums) ? own : DType::f32;
  tensor.pieces = {
      {.region = whole(tensor.shape), .file = tensor.pieces.front().file, .literal = bytes_as(tensor.dtype, sums)}};
  account.change(tensor.name, fmt::format("the trainer stores it less {}, which is added{}", plus,
                                          holds_exactly(own, sums) ? "" : " in f32"));
}

void shift_for_storing(double plus, StateDict::Tensor& tensor, Account& account) {
  auto sums = sums_of(tensor, -plus);
  const bool is_exact = holds_exactly(tensor.dtype, sums);
  if (!is_exact) tensor.dtype = DType::f64;
  tensor.source = as_function(computed_tensor(tensor.name, tensor.dtype, tensor.shape, [sums] { return sums; }).source,
                              fmt::format("x - ({})", plus), tensor.source);
  account.change(tensor.name,
                 fmt::format("the trainer stores it less {}{}", plus, is_exact ? "" : ", which is exact only in f64"));
}

}  // namespace shardwright
