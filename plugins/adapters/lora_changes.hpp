// Which of a model's tensors each of a LoRA adapter's is for. All that is listed here has the shape that it needs.
#pragma once

#include "folding.hpp"
#include "targets.hpp"

namespace shardwright::lora {

/// A tensor that was trained whole.
struct Replacement {
  const Target* target;
  ParameterPtr values;
  /// See Saved.
  bool is_copy = false;
};

struct TrainedRows {
  Place place;
  ParameterPtr values;
  Shape numbers;
};

struct Addition {
  const Target* target;
  Update update;
  /// Whether PEFT adds to the tensor itself, and not to what its module computes.
  bool is_to_tensor = false;
  /// What the update's bias is added to.
  const Target* bias = nullptr;
};

struct Changes {
  std::vector<Replacement> replacements;
  std::vector<TrainedRows> rows;
  std::vector<Addition> additions;
  /// What is saved and never used, each with a place that it belongs near.
  std::vector<std::pair<Place, ParameterPtr>> spare;
};

/// Throws for a tensor that fits nothing. The result points into `targets`.
Changes changes_to(const Targets& targets, const Data& config, const Adapter::Tensors& tensors,
                   const Data& base_config);

[[noreturn]] void refuse_shape(const Parameter& tensor, const std::string& path, const std::string& cause);

}  // namespace shardwright::lora
