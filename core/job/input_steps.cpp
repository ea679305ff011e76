// From the state dict that was opened to the one that is planned.

#include <fmt/format.h>

#include "checkpoint/config_keys.hpp"
#include "checkpoint/description.hpp"
#include "checkpoint/tensors.hpp"
#include "checkpoint/tokenizer.hpp"
#include "job/input.hpp"
#include "model/encoder.hpp"
#include "model/reading.hpp"

namespace shardwright {

void Input::take_steps() {
  state_ = opened_;
  const Registry& registry = context_.registry;
  const Data& overrides = setting("set");
  const Data& rows = setting("trim_vocab");
  // A Hugging Face folder is carried as it is. Any other config was written before the tensors, or for others.
  const bool is_foreign = (checkpoint().provenance || has_base_config_) && setting("names") != Data(stored_names);
  if (checkpoint().tensors.empty() || (!is_foreign && rows.is_null() && overrides.is_null())) return;
  if (!rows.is_null()) config();

  const bool is_readable = checkpoint().absent.empty();
  const Vocabulary tokens = vocabulary(state_);
  if (rows.is_null()) {
    const bool is_bases_vocabulary = has_base_config_ && !translation_.knows_tokens;
    trim_padding(state_, registry,
                 {translation_.padded, is_bases_vocabulary, translation_.padding_unit, is_readable, overrides});
  } else {
    trim_vocabulary(state_, tokens, rows);
  }
  if (state_.config.is_null()) return;
  if ((is_foreign && is_readable) || !rows.is_null() || !override_of(overrides, "vocab_size").is_null()) {
    // Fewer rows may also mean that a rank's file is lost, or that the config is another model's.
    const StateDict::Tensor* table = state_.find(tokens.table);
    const bool may_shrink = !rows.is_null() || (table != nullptr && !table->shape.empty() &&
                                                table->shape.front() < configured_rows(registry, state_.config) &&
                                                checkpoint().provenance.value_or(Provenance()).doubt.empty() &&
                                                token_count(state_) > 0 && token_count(state_) <= table->shape.front());
    count_rows_in_config(state_, registry, tokens, may_shrink, overrides);
  }
  if (override_of(overrides, "tie_word_embeddings") == Data(false) && state_.find(tokens.table) != nullptr &&
      state_.find(tokens.head) == nullptr) {
    throw Error(fmt::format("{} cannot be untied", label_),
                {.cause = "it stores no head, so a loader would make one up", .works = "no --set tie_word_embeddings"});
  }
  if (!is_foreign) return;
  if (translation_.is_applied && is_readable && is_tied(registry, state_.config))
    settle_tie(state_, registry, tokens, HeadCopy::drop, overrides, context_.work);
  if (has_base_config_) describe_task(state_, tokens);
  if (!packed_tensor_in(registry, parameters_of(state_)).empty()) return;
  // A trainer's own folder may also keep the quantisation of the model that it loaded.
  forget_quantisation(state_, registry);
  const bool is_set = !override_of(overrides, "dtype").is_null() || !override_of(overrides, "torch_dtype").is_null();
  if (const auto dtype = main_dtype(state_); dtype && !is_set) describe_dtype(state_, *dtype, false);
}

}  // namespace shardwright
