// Finds a model's quantised weights, by the encoding that its config names.
#pragma once

#include <shardwright/config.hpp>
#include <shardwright/registry.hpp>

#include "model/assembler.hpp"
#include "model/encoded.hpp"

namespace shardwright {

class Encoder {
 public:
  /// `config` is the model's quantisation config. Throws if no plugin has its encoding, or understands all its keys.
  Encoder(const Registry& registry, const Data& config);

  /// Replaces each group of packed tensors with the weight that they stand for. Throws if any are left over.
  void gather(StoredParameters& stored);
  /// For a model that is only a config: encodes the matrices in its blocks.
  void choose(const Module& root);
  /// The same for one weight, whose layer names its dims so. Its packed tensors have no values.
  void choose(Parameter& weight, const std::vector<std::string>& dims);

 private:
  void encode(Parameter& weight, const Shape& shape, Packing packing, StoredParameters* stored);
  void settle_leftovers(StoredParameters& stored);
  template <class Call>
  auto ask(const std::string& about, Call call) const;

  std::shared_ptr<const Scheme> scheme_;
  std::vector<std::shared_ptr<const Packing>> packings_;
};

/// Makes every quantised weight a plain f32 one, and returns their names. Scales for activations leave the tree.
std::vector<std::string> dequantise(Module& root);

/// A quantisation config without those of the `allowed` keys, at any depth, that its encoding would refuse.
Data without_keys(const Registry& registry, const Data& config, const std::vector<std::string>& allowed);

/// The quantisation config that such a file gives, or null. `read_json` gives null for a file that is not there.
/// If the model has one of its `own`, a file of the same method only fills its gaps.
Data quantisation_from(const Registry& registry, const std::function<Data(const std::string& file)>& read_json,
                       const Data& own = {});

/// The name of a tensor that holds quantised values, in any encoding. Empty if there is none.
std::string packed_tensor_in(const Registry& registry, const StoredParameters& stored);
/// Whether there is a tensor that some encoding takes for a weight's scales.
bool has_weight_scales(const Registry& registry, const StoredParameters& stored);

}  // namespace shardwright
