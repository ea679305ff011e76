// What a file's name says of it, by the conventions of the libraries and trainers that write models' folders.
#pragma once

#include <string_view>

namespace shardwright {

/// One of the files that make up a tokenizer and its chat templates. They fit only each other, so they travel as a set.
/// `name` is relative to the model's folder.
bool is_tokenizer_file(std::string_view name);

/// Whether a library opens this file as it loads the model: configs, the tokenizer, the model's own code.
/// `name` is relative to the model's folder.
bool loader_reads(std::string_view name);

}  // namespace shardwright
