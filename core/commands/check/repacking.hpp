// What `check` compares when the job stores a model as a release is stored, or quantises it.
#pragma once

#include "job/release.hpp"

namespace shardwright {

struct Repacking {
  /// Ours, with each quantised weight decoded.
  StateDict ours{};
  /// Theirs, plain and unrounded, with what a release may supply.
  StateDict theirs{};
  /// How ours are packed, where the job asked for that.
  std::map<std::string, std::shared_ptr<const Encoded>> quantised{};
  /// What a quantiser takes the weights as.
  DType dtype = DType::f32;
};

/// A tensor that is not stored as in the release is a problem.
Repacking repacking_of(const Context& context, const Input& ours, const Input& theirs, Findings& findings);

}  // namespace shardwright
