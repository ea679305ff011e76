// Sources that change a weight as it is read. All take and give f32, and each element's value depends neither on the
// region that it is read in nor on the processor.
#pragma once

#include <shardwright/view.hpp>

#include "lora_file.hpp"

namespace shardwright::lora {

using SourcePtr = std::shared_ptr<const Source>;

/// W′ = W + scale × B A, for a matrix or for each of a stack. A convolution's kernel is a matrix with a row for each
/// output.
struct Update : Factors {
  double scale = 1;
  /// The dim of the matrix that B's rows belong to.
  std::size_t out_dim = 0;
  /// A has the rows of one member after another's, and in B their columns take turns.
  std::int64_t members = 1;

  std::int64_t rank() const { return a->dims[0].size / members; }
};

/// One matrix of a stored tensor, and where it lies in the tensor that was trained.
struct Patch {
  View stored;
  View held;
  /// What is added to that tensor; or if null, its new values.
  std::shared_ptr<const Update> update;
  ParameterPtr values{};
};

/// Keeps the factors that the threads used last, since every band of a weight needs all of one.
class RecentFactors;
std::shared_ptr<RecentFactors> make_recent_factors();

SourcePtr patched(SourcePtr weight, const Shape& shape, std::vector<Patch> patches,
                  std::shared_ptr<RecentFactors> recent);

SourcePtr with_rows(SourcePtr table, const Shape& numbers, const Parameter& rows);

/// bias + scale × shift
SourcePtr shifted(SourcePtr bias, const Parameter& shift, double scale);

}  // namespace shardwright::lora
