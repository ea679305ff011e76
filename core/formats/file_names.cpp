#include "formats/file_names.hpp"

#include <fnmatch.h>

#include <array>

#include "base/text.hpp"

namespace shardwright {
namespace {

constexpr std::array tokenizer_patterns{"tokenizer.*",
                                        "tokenizer_*.*",
                                        "*.tokenizer",
                                        "tokenization_*.py",
                                        "special_tokens_map.json",
                                        "added_tokens.json",
                                        "vocab.*",
                                        "vocab-*.json",
                                        "*_vocab.json",
                                        "merges.txt",
                                        "bpe.codes",
                                        "dict.txt",
                                        "emoji.json",
                                        "byte_maps.json",
                                        "normalizer.json",
                                        "word_shape.json",
                                        "word_pronunciation.json",
                                        "*.model",
                                        "*.spm",
                                        "*.tiktoken",
                                        "tekken*.json",
                                        "chat_template.*",
                                        "additional_chat_templates/*",
                                        "tokenizer/*"};

constexpr std::array loaded_patterns{"config.json",
                                     "generation_config.json",
                                     "adapter_config.json",
                                     "*processor_config.json",
                                     "audio_tokenizer_config.json",
                                     "quantize_config.json",
                                     "quant_config.json",
                                     "hf_quant_config.json",
                                     "quantization_config.json",
                                     "modules.json",
                                     "sentence_*_config.json",
                                     "config_sentence_transformers.json",
                                     "model_index.json",
                                     "modeling_*.py",
                                     "configuration_*.py",
                                     "*processing_*.py"};

template <std::size_t count>
bool fits_any(const std::array<const char*, count>& patterns, std::string_view name, int flags) {
  const std::string text = lower(name);
  return std::ranges::any_of(patterns, [&](const char* one) { return ::fnmatch(one, text.c_str(), flags) == 0; });
}

}  // namespace

bool is_tokenizer_file(std::string_view name) { return fits_any(tokenizer_patterns, name, FNM_PATHNAME | FNM_PERIOD); }

bool loader_reads(std::string_view name) {
  return is_tokenizer_file(name) || fits_any(loaded_patterns, name, FNM_PATHNAME | FNM_PERIOD);
}

}  // namespace shardwright
