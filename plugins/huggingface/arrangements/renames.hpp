// The two spellings of a tensor's name: in transformers' files, and in its memory.
#pragma once

#include <shardwright/data.hpp>
#include <string>
#include <vector>

namespace shardwright::huggingface {

/// A run of dotted words with two spellings, as arrangements.conventions.toml writes it.
class Respelling {
 public:
  /// If there is a `scope`, only what follows one of its words is respelt.
  Respelling(const Data& entry, std::vector<std::string> scope);

  /// Returns whether the name had the saved spelling.
  bool to_memory(std::string& name) const { return replace(saved_, held_, name); }
  void to_saved(std::string& name) const { replace(held_, saved_, name); }
  /// transformers reads the saved spelling, but writes it only for a model that it read so.
  bool is_optional() const { return is_optional_; }

 private:
  struct Word {
    std::string text;
    /// A hole is carried over to the other spelling. It takes one of `choices`, or any word if there are none.
    bool is_hole = false;
    std::vector<std::string> choices{};
  };

  struct Spelling {
    bool is_at_start = false;
    std::vector<Word> words;
    /// Its longest plain word, which settles most names at once.
    std::string clue;
  };

  static Spelling parse(std::string_view text);
  static std::size_t end_of_match(const Spelling& spelling, std::string_view name, std::size_t at,
                                  std::vector<std::string>& holes);
  std::size_t start_of_scope(const std::string& name) const;
  bool replace(const Spelling& from, const Spelling& to, std::string& name) const;

  Spelling saved_;
  Spelling held_;
  std::vector<std::string> scope_;
  bool is_optional_;
};

}  // namespace shardwright::huggingface
