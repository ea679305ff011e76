// The tensors with a row for each token: which rows are padding, and whether the head is the table.
#pragma once

#include <map>
#include <shardwright/config.hpp>
#include <shardwright/model_library.hpp>
#include <shardwright/registry.hpp>
#include <shardwright/state_dict.hpp>
#include <shardwright/work.hpp>

namespace shardwright::huggingface {

/// What is known of a checkpoint's rows, besides its config and its tokenizer.
struct RowFacts {
  /// The tensors that its format pads, each with the multiple that it was padded to, or 0.
  std::map<std::string, std::int64_t> padded{};
  /// The config was written for another checkpoint, and knows nothing of tokens that were added since.
  bool has_base_config = false;
  /// See NamingOutcome.
  std::int64_t padding_unit = 0;
  /// False if some of its files are missing.
  bool is_readable = true;
  /// The user's keys of the config.
  Data overrides{};
};

/// 0 if the config does not say.
std::int64_t configured_rows(const Registry& registry, const Data& config);

void trim_padding(StateDict& state, const Registry& registry, const RowFacts& facts);

/// Keeps the first `rows` rows, as the user asks.
void trim_vocabulary(StateDict& state, const Vocabulary& vocabulary, const Data& rows);

/// Makes the config count the rows that there are. Fewer than it counts are an error, unless `may_shrink`.
void count_rows_in_config(StateDict& state, const Registry& registry, const Vocabulary& vocabulary, bool may_shrink,
                          const Data& overrides);

/// For a config that ties the head. A stored head that differs from the table is the one that the model uses, so the
/// config is untied.
void settle_tie(StateDict& state, const Registry& registry, const Vocabulary& vocabulary, HeadCopy copy,
                const Data& overrides, Work& work);

/// Besides a head, an encoder and a decoder share their table, and a masked language model's head has its bias twice.
void drop_copies(StateDict& state, const Vocabulary& vocabulary, Work& work);
/// Those, and the head.
void add_copies(StateDict& state, const Vocabulary& vocabulary, bool is_head_tied);

}  // namespace shardwright::huggingface
