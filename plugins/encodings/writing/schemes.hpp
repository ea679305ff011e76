// What --quantise can name: llmcompressor's presets, and plain words for the usual ones.
#pragma once

#include <shardwright/encoding.hpp>

namespace shardwright::encodings {

std::vector<std::string> scheme_names();
/// With the quantization_config that llmcompressor writes for it.
std::optional<NamedScheme> scheme_named(const std::string& name);

}  // namespace shardwright::encodings
