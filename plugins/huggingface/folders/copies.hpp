// Whether a further file of weights is another copy of a model, or holds something of its own.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <shardwright/format.hpp>

#include "weight_names.hpp"

namespace shardwright::huggingface {

/// The headers of a file; nothing if no format reads it.
using HeaderReader = std::function<std::optional<Checkpoint>(const Location&)>;

/// Whether all that a checkpoint holds is an optimizer's state, counters and the like.
bool holds_no_model(const Checkpoint& checkpoint);

class Copies {
 public:
  enum class Kind : std::uint8_t {
    copy,
    other_step,
    trainer_state,
    /// Weights that the model does not have, or other values for those that it has.
    distinct,
    /// It is named as a copy, and holds both some of the model's tensors and others.
    mixed
  };

  /// Both must outlive it.
  Copies(const Checkpoint& model, const HeaderReader& read);

  Kind judge(const Location& path, const WeightsName& name);

 private:
  struct Overlap {
    bool shares = false;
    bool adds = false;
  };

  bool is_named_as_copy(const WeightsName& name) const;
  Kind judge_named_copy(const std::optional<Checkpoint>& other, const WeightsName& name);
  Overlap overlap_with(const Checkpoint& other);
  bool has_same_sizes(const Checkpoint& other, bool is_shard) const;
  bool knows(std::string_view name) const;
  bool has_same_bytes(const Checkpoint& other) const;

  const Checkpoint& model_;
  const HeaderReader& read_;
  /// Of the model's first file, unless that is a rank's.
  std::optional<WeightsName> own_;
  /// These are filled when first needed.
  std::map<std::string_view, const StoredTensor*> tensors_;
  std::set<std::string_view> tails_;
  std::set<Shape> embeddings_;
};

}  // namespace shardwright::huggingface
