// A pipeline schedule: the order in which each stage works. The host derives timing and memory from it.
//
//   SHARDWRIGHT_PLUGIN("my_schedule", registry) { registry.add<MySchedule>("my_schedule"); }
#pragma once

#include <cstdint>
#include <shardwright/extension.hpp>
#include <vector>

namespace shardwright {

struct PipelineShape {
  std::int64_t stages = 1;
  /// The cells on each stage.
  std::int64_t chunks = 1;
  std::int64_t micro_batches = 1;
};

/// `backward` is both gradients at once. Done apart, only the input's keeps the cell before waiting, and the
/// activations stay until the weights' is done.
enum class Pass : std::uint8_t { forward, backward, input_gradient, weight_gradient };

struct Task {
  Pass pass = Pass::forward;
  /// Cells are numbered in the order that the model runs through them. Cell 0 is on stage 0.
  std::int64_t cell = 0;
  std::int64_t micro_batch = 0;
  /// It and the next task start once both can, and deliver together.
  bool paired_with_next = false;
};

class SHARDWRIGHT_API Schedule : public Extension {
 public:
  static constexpr std::string_view category = "schedule";
  ~Schedule() override;

  /// The one number of chunks that it works with, or 0 if the user chooses.
  virtual std::int64_t fixed_chunks() const = 0;
  /// All that `stage` does in one step. A cell lies on the stage that lists it.
  /// Throws an Error for a shape that the schedule cannot run.
  virtual std::vector<Task> order(const PipelineShape& shape, std::int64_t stage) const = 0;
};

}  // namespace shardwright
