// The model that --like names: the way that it is stored, and what a run may take from it.
#pragma once

#include <map>

#include "job/input.hpp"

namespace shardwright {

/// A model's tensors by name, with a quantised weight as one.
using LogicalTensors = std::map<std::string, std::shared_ptr<const Parameter>>;
LogicalTensors logical_tensors(const Model& model);

class Release {
 public:
  /// Something that a run lacks by design. All but a head that another has replaced are taken from the release.
  enum class Lack : std::uint8_t { none, replaced_head, prediction_layer, tower, activation_scales, constant };

  /// Throws if `run` is another kind of model.
  Release(const Context& context, const Input& run);

  const Input& input() const { return input_; }
  const LogicalTensors& tensors() const { return tensors_; }
  /// The dtype that its weights had before they were quantised.
  DType dtype() const { return dtype_; }
  const Vocabulary& vocabulary() const { return vocabulary_; }

  /// Gives plain tensors the release's names and arrangement. Those that it has no place for stay.
  void arrange(StateDict& state) const;
  /// Why an arranged run lacks each tensor that only the release has. A part is lacked whole, or not by design.
  std::map<std::string, Lack> lacked_by(const StateDict& state) const;

 private:
  /// The outermost tower or prediction layer that holds a tensor.
  std::pair<std::string, Lack> part_with(const std::string& name) const;

  const Context& context_;
  Input input_;
  Model model_;
  LogicalTensors tensors_;
  /// The same, without the scales for activations.
  StateDict weights_;
  DType dtype_ = DType::f32;
  Vocabulary vocabulary_;
  std::vector<std::string> tower_words_;
  std::vector<std::string> prediction_words_;
};

/// For the account.
std::string reason_for(Release::Lack lack);

}  // namespace shardwright
