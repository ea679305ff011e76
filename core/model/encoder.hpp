// Finds a model's quantised weights, by the encoding that its config names.
#pragma once

#include <shardwright/registry.hpp>

#include "model/assembler.hpp"
#include "model/encoded.hpp"

namespace shardwright {

class Encoder {
 public:
  /// `config` is the model's `quantization_config`. Throws if no plugin has its encoding.
  Encoder(const Registry& registry, const Data& config);

  /// Replaces each group of packed tensors with the weight that they stand for.
  void gather(StoredParameters& stored);
  /// For a model that is only a config: encodes the matrices in its blocks.
  void choose(const Module& root);

 private:
  void choose(Parameter& weight, const std::vector<std::string>& dims);
  void encode(Parameter& weight, const Shape& shape, Packing packing, StoredParameters* stored);
  template <class Call>
  auto ask(const std::string& about, Call call) const;

  std::shared_ptr<const Scheme> scheme_;
  std::vector<std::shared_ptr<const Packing>> packings_;
};

/// Makes every quantised weight a plain f32 one, and returns their names.
std::vector<std::string> dequantise(const Module& root);

}  // namespace shardwright
