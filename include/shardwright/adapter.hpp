// A kind of adapter, such as LoRA: it makes the mutators that join an adapter's tensors to their base model.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <shardwright/known_keys.hpp>
#include <shardwright/mutator.hpp>
#include <vector>

namespace shardwright {

/// What becomes of an adapter.
enum class Joining : std::uint8_t {
  /// Its tensors lie beside the base's, to be cut and stored. The base stays as it is.
  carry,
  /// The same, to be run. What cannot run beside the base is folded into it, as f32.
  attach,
  fold,
};

/// What an adapter shows of one tensor of the model that it was trained on. That model may have had more tokens than
/// its base, or another head.
struct TrainedTensor {
  /// As that model had it in memory.
  std::string name;
  /// If the adapter has it whole: as the model had it, and as a copy of its module did, which shares nothing.
  std::shared_ptr<const Parameter> values;
  std::shared_ptr<const Parameter> copy;
  /// Its length along the first dim, where an update shows that; else 0.
  std::int64_t rows = 0;
  /// The rows that the adapter gives new values.
  Shape set_rows;
};

/// It is registered under the kind that the adapter's `config` names, in lower case: for PEFT, its `peft_type`.
/// A mutator must use every one of `tensors`, or throw.
class SHARDWRIGHT_API Adapter : public Extension {
 public:
  static constexpr std::string_view category = "adapter";

  using Tensors = std::vector<std::shared_ptr<Parameter>>;

  ~Adapter() override;

  /// Puts the tensors into the tree under their own names, to be cut and run beside the base's.
  virtual std::unique_ptr<Mutator> attach(const Data& config, const Tensors& tensors) const = 0;
  /// Changes the base's weights instead. Those that it leaves as f32 are rounded once, at the end.
  virtual std::unique_ptr<Mutator> fold(const Data& config, const Tensors& tensors) const = 0;
  /// What the host calls. By default it is one of the two above.
  virtual std::unique_ptr<Mutator> join(Joining how, const Data& config, const Tensors& tensors,
                                        const Data& /*base_config*/) const {
    return how == Joining::fold ? fold(config, tensors) : attach(config, tensors);
  }
  /// The host makes the base fit these before it builds its tree.
  virtual std::vector<TrainedTensor> trained_on(const Data& /*config*/, const Tensors& /*tensors*/) const { return {}; }

  /// The keys of `config` that it understands; the host refuses any other. By default it judges `config` itself.
  virtual std::optional<KnownKeys> known_keys() const;
};

}  // namespace shardwright
