#include "weight_names.hpp"

#include <fmt/format.h>

#include <array>
#include <shardwright/text.hpp>

#include "file_names.hpp"

namespace shardwright::huggingface {
namespace {

constexpr std::array weight_endings{"safetensors", "bin",   "pt",   "pth",      "ckpt",      "distcp", "h5",
                                    "msgpack",     "ot",    "onnx", "pdparams", "onnx_data", "gguf",   "ggml",
                                    "tflite",      "keras", "nemo", "mlmodel",  "flashpack"};
constexpr std::array precisions{"fp32", "bf16", "fp16", "f32", "f16", "fp8"};
/// In the order in which they are preferred.
constexpr std::array model_stems{"model",
                                 "diffusion_pytorch_model",
                                 "pytorch_model",
                                 "open_clip_model",
                                 "open_clip_pytorch_model",
                                 "pytorch_model_fsdp",
                                 "consolidated",
                                 "diffusion_flax_model",
                                 "flax_model",
                                 "tf_model",
                                 "rust_model",
                                 "openvino_model"};
constexpr std::array adapter_stems{"adapter_model", "pytorch_lora_weights"};
constexpr std::size_t max_shard_digits = 6;

/// Where `-00001-of-00002` stands in a name.
struct Numbering {
  std::size_t begin;
  std::size_t middle;
  std::size_t end;
};

constexpr std::string_view of_word = "-of-";

std::optional<Numbering> numbering_in(std::string_view name) {
  const std::size_t middle = name.rfind(of_word);
  if (middle == std::string_view::npos || middle == 0) return std::nullopt;
  const std::size_t begin = name.find_last_not_of("0123456789", middle - 1);
  const std::size_t end = std::min(name.find_first_not_of("0123456789", middle + of_word.size()), name.size());
  const std::size_t digits = end - middle - of_word.size();
  if (begin == std::string_view::npos || begin + 1 == middle || digits == 0 || digits > max_shard_digits ||
      (name[begin] != '-' && name[begin] != '_'))
    return std::nullopt;
  return Numbering{begin, middle, end};
}

template <class Words>
int place_among(const Words& words, const std::string& word) {
  return static_cast<int>(std::find(words.begin(), words.end(), word) - words.begin());
}

}  // namespace

WeightsName::Role WeightsName::role() const {
  if (contains(adapter_stems, stem)) return Role::adapter;
  // People save anything as model.pt, and no library looks for that.
  if (stem == "model" && (ending == "pt" || ending == "pth" || ending == "bin")) return Role::none;
  return contains(model_stems, stem) ? Role::model : Role::none;
}

bool WeightsName::is_export() const {
  // These are named after the model, with a word for the part if they hold only that.
  if (contains(std::array{"gguf", "ggml", "nemo"}, ending)) {
    return !name_fits(stem, {"*mmproj*", "*projector*", "*lora*", "*adapter*", "*vocoder*", "*codec*", "*tokenizer*",
                             "*imatrix*", "*draft*", "mtp*", "*[-_.]mtp", "vae*", "*[-_.]vae"});
  }
  // The Hub's conversions to TensorFlow Lite are named for their sequence length.
  if (ending == "tflite" && name_fits(stem, {"[0-9]*"})) return true;
  // A speech model's vad.onnx is a part of it, not a conversion.
  return (ending.starts_with("onnx") || ending == "tflite" || ending == "mlmodel") &&
         name_fits(stem, {"model*", "encoder_model*", "decoder_model*", "decoder_with_past_model*"});
}

int WeightsName::preference() const {
  const int layout = is_index ? 1 : (shards > 0 ? 2 : 0);
  const std::array ranks{role() == Role::model ? 0 : 1,
                         stem == "consolidated" ? 1 : 0,
                         precision.empty() ? 0 : 1 + place_among(precisions, precision),
                         place_among(weight_endings, ending),
                         place_among(model_stems, stem),
                         layout};
  int all = 0;
  for (const int rank : ranks) all = 32 * all + rank;
  return all;
}

bool WeightsName::goes_with(const WeightsName& other) const {
  return stem == other.stem && ending == other.ending && precision == other.precision &&
         (shards == other.shards || is_index || other.is_index);
}

std::optional<WeightsName> weights_name(std::string_view file_name) {
  std::string name = lower(file_name);
  if (is_tokenizer_file(name) || name_fits(name, {"*args.bin"})) return std::nullopt;
  WeightsName found;
  if (const auto numbering = numbering_in(name)) {
    found.shards = std::stoll(name.substr(numbering->middle + of_word.size(), max_shard_digits));
    name.erase(numbering->begin, numbering->end - numbering->begin);
  }
  std::vector<std::string> words = split(name, '.');
  if (words.size() < 2) return std::nullopt;
  found.stem = words.front();
  words.erase(words.begin());
  found.is_index = words.back() == "json" && contains(words, "index");
  if (found.is_index) std::erase_if(words, [](const std::string& word) { return word == "json" || word == "index"; });
  // TensorFlow's and ONNX's companions: model.ckpt.index, model.onnx.data.
  if (words.size() > 1 && contains(std::array{"index", "meta", "data"}, words.back())) words.pop_back();
  std::erase_if(words, [&](const std::string& word) {
    if (contains(precisions, word)) found.precision = word;
    return word == found.precision;
  });
  if (words.empty() || !contains(weight_endings, words.back())) return std::nullopt;
  found.ending = words.back();
  for (const std::string& word : words) {
    if (word != found.ending) found.stem += "." + word;
  }
  return found;
}

std::string sibling_shard(std::string_view shard, std::int64_t number) {
  const Numbering at = numbering_in(lower(shard)).value();
  return fmt::format("{}{:0{}}{}", shard.substr(0, at.begin + 1), number, at.middle - at.begin - 1,
                     shard.substr(at.middle));
}

bool is_rank_file(std::string_view file_name) {
  return name_fits(file_name, {"*.distcp", "rank-[0-9]*.safetensors", "model-*rank-[0-9]*-part-[0-9]*.safetensors",
                               "shard-[0-9]*-model-*.safetensors", "*mp_rank_[0-9]*_states.pt", "model_optim_rng.pt",
                               "*_world_size_[0-9]*_rank_[0-9]*.pt", "consolidated.[0-9]*.pth"});
}

}  // namespace shardwright::huggingface
