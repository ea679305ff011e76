// A kind of adapter, such as LoRA: it makes the mutators that join an adapter's tensors to their base model.
#pragma once

#include <memory>
#include <optional>
#include <shardwright/known_keys.hpp>
#include <shardwright/mutator.hpp>
#include <vector>

namespace shardwright {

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

  /// The keys of `config` that it understands; the host refuses any other. By default it judges `config` itself.
  virtual std::optional<KnownKeys> known_keys() const;
};

}  // namespace shardwright
