// Tensors that one computation yields together, such as a quantised weight's codes and its scales.
#pragma once

#include <cstdint>
#include <shardwright/source.hpp>

namespace shardwright {

/// Reading the main one keeps the others' values for a while. Whoever reads those next reads the inputs only once.
class JointSource : public Source {
 public:
  /// The same for all that are computed together.
  virtual const void* computation() const = 0;
  virtual bool is_main() const = 0;
  /// Bands of a multiple of this size have no inputs in common.
  virtual std::int64_t step_bytes() const = 0;
};

}  // namespace shardwright
