// What verify found, and how it is shown.
#pragma once

#include <shardwright/job.hpp>
#include <string>
#include <vector>

#include "execute/comparison.hpp"

namespace shardwright {

struct VerifyReport {
  std::string subject{};
  std::string reference{};
  Shape input_shape{};
  /// The whole model was put together from the very shards that it is compared with.
  bool against_itself = false;
  /// In running order: a module comes after those inside it.
  std::vector<ModuleComparison> modules{};
  /// Decoding against one full pass, if there were any steps.
  std::int64_t decoded_steps = 0;
  std::int64_t prompt_length = 0;
  std::vector<ModuleComparison> decoded{};
  /// The paths of the parts that the inputs did not reach, or that nothing says how to run.
  std::vector<std::string> not_run{};
  /// Whether the values of the tensors that were not run were compared with another checkpoint's.
  bool has_compared_values = false;
  /// Weights that hold a NaN or an infinity, each with its rank.
  std::vector<std::pair<std::string, std::int64_t>> non_finite{};
  /// Damage to the checkpoint.
  std::vector<std::string> problems{};
};

/// What the verdict calls the model that ran on one rank. `original` is the label of another checkpoint, or empty.
std::string whole_reference(const std::string& original, bool is_own_shards);

Result to_result(const VerifyReport& report);

}  // namespace shardwright
