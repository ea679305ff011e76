// What a file's name says of it, by the conventions of the libraries that load models' folders.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <shardwright/config.hpp>
#include <string_view>

namespace shardwright::huggingface {

inline constexpr std::string_view adapter_config_name = "adapter_config.json";

/// Whether a name fits one of some shell patterns, in any case. `*` stops at a slash.
bool name_fits(std::string_view name, std::initializer_list<const char*> patterns);

/// One of the files that make up a tokenizer and its chat templates. They fit only each other, so they travel as a set.
/// `name` is relative to the model's folder.
bool is_tokenizer_file(std::string_view name);

inline constexpr std::string_view tokenizer_folder = "tokenizer/";

/// The files of each set fit only each other, so a set comes whole from one folder.
enum class TokenizerSet : std::uint8_t { none, vocabulary, settings, chat_template };

/// A tokenizer's code is of no set.
TokenizerSet tokenizer_set_of(std::string_view name);

/// A model card or a licence.
bool is_card_or_licence(std::string_view name);

/// Whether a library opens this file as it loads the model: configs, the tokenizer, the model's own code.
/// `name` is relative to the model's folder.
bool loader_reads(std::string_view name);

/// Whether a file holds weights or indexes them.
bool is_weights_file(std::string_view name);

}  // namespace shardwright::huggingface
