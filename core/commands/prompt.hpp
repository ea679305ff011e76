// A prompt that is text: its ids, how the model says to go on from them, and the text of what it generated.
#pragma once

#include <shardwright/tokenizer.hpp>

#include "job/input.hpp"

namespace shardwright {

/// What a model's files say about greedy decoding.
struct Greedy {
  std::vector<std::int64_t> end_tokens{};
  /// Tokens that are already in the sequence become less likely by this factor.
  float repetition_penalty = 1;
};

/// Every process makes one, and the first asks the tokenizer.
class Prompt {
 public:
  /// From the setting `prompt`, with the tokenizer that a merge of the input would have.
  Prompt(const Context& context, const Input& input);

  const std::vector<std::int64_t>& ids() const { return ids_; }
  const Greedy& greedy() const { return greedy_; }

  /// Makes the text of `all`, which begins with the prompt's ids, the result. For the first process.
  void tell(const std::vector<std::int64_t>& all, Result& result) const;

 private:
  const Tokenizer& tokenizer_;
  Tokenizer::Files files_;
  std::vector<std::int64_t> ids_;
  Greedy greedy_;
};

}  // namespace shardwright
