// What the name of a file of weights says: whose convention it follows, and which part or variant it is.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace shardwright::huggingface {

/// Such as `model-00001-of-00002.fp16.safetensors` or `pytorch_model.bin.index.json`, in lower case.
struct WeightsName {
  /// What a library takes a file of this name for.
  enum class Role : std::uint8_t { none, model, adapter };

  /// `model`, `pytorch_model`
  std::string stem;
  /// `safetensors`, `bin`
  std::string ending;
  /// `fp16`; empty for the file that is loaded by default.
  std::string precision{};
  /// 0 if it is not one of several numbered files.
  std::int64_t shards = 0;
  bool is_index = false;

  Role role() const;
  /// A model converted for another runtime: ONNX, GGUF, TensorFlow Lite.
  bool is_export() const;
  /// Orders the copies of one model as loaders prefer them; the least is first.
  int preference() const;
  /// Whether both are files of one save: they differ only in their number, or one is the index.
  bool goes_with(const WeightsName& other) const;
};

/// Nothing for a file that holds no weights, and indexes none.
std::optional<WeightsName> weights_name(std::string_view file_name);

/// The name that the file numbered `number` has in the same set as `shard`.
std::string sibling_shard(std::string_view shard, std::int64_t number);

/// One rank's part of a save, which is of no use without the rest.
bool is_rank_file(std::string_view file_name);

}  // namespace shardwright::huggingface
