#include "file_names.hpp"

#include <fnmatch.h>

#include <shardwright/text.hpp>

#include "weight_names.hpp"

namespace shardwright::huggingface {

bool name_fits(std::string_view name, std::initializer_list<const char*> patterns) {
  const std::string text(name);
  return std::ranges::any_of(patterns, [&](const char* pattern) {
    return ::fnmatch(pattern, text.c_str(), FNM_PATHNAME | FNM_PERIOD | FNM_CASEFOLD) == 0;
  });
}

bool is_tokenizer_file(std::string_view name) {
  const bool is_settings = name_fits(name, {"tokenizer.json", "tokenizer.[0-9]*.json", "tokenizer_config.json",
                                            "special_tokens_map.json", "added_tokens.json", "tokenization_*.py"});
  const bool is_pieces = name_fits(name, {"tokenizer.model*", "tokenizer_model.*", "*tokenizer*.model", "*.tokenizer",
                                          "*piece*.model", "spm*.model", "*.spm", "*tiktoken*", "tekken*.json"});
  const bool is_words = name_fits(name, {"*vocab.json", "*vocab.txt", "vocab-*.json", "vocab.bpe", "merges.txt"});
  const bool is_rare = name_fits(name, {"bpe.codes", "dict.txt", "emoji.json", "byte_maps.json", "normalizer.json",
                                        "word_shape.json", "word_pronunciation.json"});
  const bool is_template =
      name_fits(name, {"chat_template.jinja", "chat_template.json", "additional_chat_templates/*"});
  return is_settings || is_pieces || is_words || is_rare || is_template || name_fits(name, {"tokenizer/*"});
}

TokenizerSet tokenizer_set_of(std::string_view name) {
  if (name.starts_with(tokenizer_folder) && is_tokenizer_file(name.substr(tokenizer_folder.size())))
    name.remove_prefix(tokenizer_folder.size());
  if (!is_tokenizer_file(name) || name.ends_with(".py")) return TokenizerSet::none;
  if (name.find("chat_template") != std::string_view::npos) return TokenizerSet::chat_template;
  return name_fits(name, {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"})
             ? TokenizerSet::settings
             : TokenizerSet::vocabulary;
}

bool is_card_or_licence(std::string_view name) {
  return name_fits(name, {"readme", "readme.*", "licen[cs]e", "licen[cs]e[-.]*", "model_licen[cs]e*", "copying",
                          "notice", "notice.*", "use_policy.*"});
}

bool loader_reads(std::string_view name) {
  const bool is_transformers =
      name_fits(name, {"config.json", "generation_config.json", "adapter_config.json", "*processor_config.json",
                       "audio_tokenizer_config.json", "alphabet.json", "speaker_embeddings_path.json"});
  const bool is_code = name_fits(name, {"modeling_*.py", "configuration_*.py", "processing_*.py", "*_processing_*.py"});
  const bool is_quantisers = name_fits(name, {"quant*_config.json", "hf_quant_config.json"});
  const bool is_others =
      name_fits(name, {"modules.json", "sentence_*_config.json", "config_sentence_transformers.json",
                       "router_config.json", "model_index.json", "open_clip_config.json", "params.json"});
  return is_tokenizer_file(name) || is_transformers || is_code || is_quantisers || is_others;
}

bool is_weights_file(std::string_view name) { return weights_name(name.substr(name.rfind('/') + 1)).has_value(); }

}  // namespace shardwright::huggingface
