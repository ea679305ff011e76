// What a PEFT LoRA adapter holds, and which of a base model's modules each part is for.
#pragma once

#include <shardwright/adapter.hpp>

namespace shardwright::lora {

/// W′ = W + scale × B A
struct Update {
  std::shared_ptr<Parameter> a;
  std::shared_ptr<Parameter> b;
  double scale = 1;
  /// An embedding's A is [rank, vocab], and its table is stored as [in, out].
  bool is_lookup = false;
};

struct Change {
  Update update;
  /// Tensors that were trained whole, by their names in the module.
  std::map<std::string, std::shared_ptr<Parameter>> replaced;
  /// Whether those are of a copy of the module, which shares nothing. PEFT loads any others into the base's own
  /// tensors.
  bool is_copy = false;
  /// What PEFT saves beside such a copy at times, and never runs: the frozen original, and the copy under a second
  /// name.
  Adapter::Tensors spare;
};

/// By the path of the module below `root`. Throws for a tensor that fits nothing.
std::map<std::string, Change> changes_to(const Branch& root, const Data& config, const Adapter::Tensors& tensors);

}  // namespace shardwright::lora
