// Between text and ids, for `forward --prompt`. The library has no tokenizer and runs no programs, so whoever embeds it
// registers one under the name `default`, as the command line and the Python package do.
#pragma once

#include <cstdint>
#include <map>
#include <shardwright/extension.hpp>
#include <string>
#include <vector>

namespace shardwright {

class SHARDWRIGHT_API Tokenizer : public Extension {
 public:
  static constexpr std::string_view category = "tokenizer";
  /// The contents of the model's files that describe its tokenizer, by name.
  using Files = std::map<std::string, std::string>;

  ~Tokenizer() override;

  /// With the special tokens that the tokenizer adds.
  virtual std::vector<std::int64_t> encode(const Files& files, const std::string& text) const = 0;
  /// A text for each sequence, without special tokens.
  virtual std::vector<std::string> decode(const Files& files,
                                          const std::vector<std::vector<std::int64_t>>& sequences) const = 0;
};

}  // namespace shardwright
