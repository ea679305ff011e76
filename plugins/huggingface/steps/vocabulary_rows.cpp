#include "vocabulary_rows.hpp"

#include <fmt/format.h>

#include <set>
#include <shardwright/checked.hpp>
#include <shardwright/config.hpp>
#include <shardwright/text.hpp>
#include <shardwright/training_state.hpp>

#include "config_keys.hpp"
#include "tensors.hpp"
#include "tokenizer.hpp"

namespace shardwright::huggingface {
namespace {

constexpr const char* rows_key = "vocab_size";

/// A source takes global indices, so the first rows need no other. Moments lose the same ones.
void keep_rows(StateDict& state, const std::string& name, std::size_t dim, std::int64_t rows, std::string_view why) {
  const Shape before = state.find(name)->shape;
  if (before[dim] <= rows) return;
  state.account.leave_out(fmt::format("{}[{}{}:{}]", name, dim == 0 ? "" : ":, ", rows, before[dim]), std::string(why));
  for (StateDict::Tensor& tensor : state.tensors) {
    if (tensor.shape == before && (tensor.name == name || (tensor.owner && tensor.owner->parameter == name)))
      tensor.shape[dim] = rows;
  }
}

/// How many rows of a padded tensor are tokens.
std::int64_t token_rows(const StateDict::Tensor& tensor, std::int64_t multiple, std::int64_t configured,
                        std::int64_t tokens, const RowFacts& facts) {
  const std::int64_t stored = tensor.shape.front();
  if (!override_of(facts.overrides, rows_key).is_null()) return configured;
  const std::int64_t counted = std::min(stored, std::max(configured, tokens));
  // More rows than this vocabulary is padded to show that it was another.
  if (multiple > 0 && stored > ceil_divide(counted, multiple) * multiple && facts.has_base_config)
    return facts.is_readable ? start_of_zero_rows(tensor, counted) : stored;
  if (!facts.is_readable) return counted;
  // Some tokenizers have a few ids that the model never had rows for. Those were then padded with zeros.
  const std::int64_t end = start_of_zero_rows(tensor, configured);
  if (end == configured) return configured;
  const bool is_padding_edge = end == stored || (facts.padding_unit > 0 && end % facts.padding_unit == 0);
  return facts.has_base_config && !is_padding_edge ? std::max(end, counted) : counted;
}

/// Its training state goes to the original, if that has none.
void drop_copy(StateDict& state, const std::string& name, const std::string& original) {
  state.account.leave_out(name, fmt::format("a copy of {}, to which it is tied", original));
  std::set<std::string> names;
  for (const StateDict::Tensor& tensor : state.tensors) names.insert(tensor.name);
  const auto follows = [&](const StateDict::Tensor& one) { return one.owner && one.owner->parameter == name; };
  std::erase_if(state.tensors, [&](const StateDict::Tensor& tensor) {
    return tensor.name == name || (follows(tensor) && names.contains(tensor.owner->with(original)));
  });
  for (StateDict::Tensor& tensor : state.tensors) {
    if (!follows(tensor)) continue;
    tensor.name = tensor.owner->with(original);
    tensor.entry = moved_entry(*tensor.entry, *tensor.owner, original);
    tensor.owner->parameter = original;
  }
}

/// For each further name that a stored tensor has in memory, the first.
std::map<std::string, std::string> second_names(const StateDict& state, const Vocabulary& vocabulary) {
  std::map<std::string, std::string> names;
  for (const std::string prefix : {"", "model.", "transformer."}) {
    const std::string table = prefix + "shared.weight";
    if (state.find(table) == nullptr) continue;
    for (const char* half : {"encoder.", "decoder."}) {
      const auto is_in_half = [&](const StateDict::Tensor& tensor) { return tensor.name.starts_with(prefix + half); };
      if (std::ranges::any_of(state.tensors, is_in_half)) names[prefix + half + "embed_tokens.weight"] = table;
    }
  }
  if (constexpr std::string_view inner = "decoder.weight"; vocabulary.head.ends_with(inner)) {
    const std::string head = vocabulary.head.substr(0, vocabulary.head.size() - inner.size());
    if (state.find(head + "bias") != nullptr) names[head + "decoder.bias"] = head + "bias";
  }
  return names;
}

}  // namespace

std::int64_t configured_rows(const Registry& registry, const Data& config) {
  const Data rows = language_config(registry, config)[rows_key];
  return rows.is_int() ? std::max<std::int64_t>(rows.as_int(), 0) : 0;
}

void trim_padding(StateDict& state, const Registry& registry, const RowFacts& facts) {
  const std::int64_t configured = facts.padded.empty() ? 0 : configured_rows(registry, state.config);
  if (configured == 0) return;
  std::vector<std::string> longer;
  for (const auto& entry : facts.padded) {
    const StateDict::Tensor* tensor = state.find(entry.first);
    if (tensor != nullptr && !tensor->shape.empty() && tensor->shape.front() > configured)
      longer.push_back(entry.first);
  }
  const std::int64_t tokens = longer.empty() ? 0 : token_count(state);
  std::int64_t rows = configured;
  for (const std::string& name : longer)
    rows = std::max(rows, token_rows(*state.find(name), facts.padded.at(name), configured, tokens, facts));
  for (const std::string& name : longer) keep_rows(state, name, 0, rows, "padding that the format added");
}

void trim_vocabulary(StateDict& state, const Vocabulary& vocabulary, const Data& rows) {
  if (vocabulary.tensors.empty())
    throw Error("cannot tell which tensors have a row for each token",
                {.where = rows.origin(), .works = "--family NAME"});
  for (const auto& [path, id] : leaves_of(state.config)) {
    if (!path.ends_with("_token_id") || !id.is_int() || id.as_int() < rows.as_int()) continue;
    throw Error(fmt::format("cannot keep only {}", plural(rows.as_int(), "row")),
                {.where = rows.origin(),
                 .cause = fmt::format("the config's {} is {}", path, id.as_int()),
                 .works = fmt::format("--set {}=null, or another token's id", path)});
  }
  for (const auto& [name, dim] : vocabulary.tensors) {
    if (const std::int64_t stored = state.find(name)->shape[dim]; stored < rows.as_int()) {
      throw Error(fmt::format("cannot keep {} of {}", plural(rows.as_int(), "row"), name),
                  {.where = rows.origin(),
                   .cause = fmt::format("it has {}", stored),
                   .works = fmt::format("--trim-vocab {}, or fewer", stored)});
    }
    keep_rows(state, name, dim, rows.as_int(), "past --trim-vocab");
  }
}

void count_rows_in_config(StateDict& state, const Registry& registry, const Vocabulary& vocabulary, bool may_shrink,
                          const Data& overrides) {
  std::set<std::int64_t> sizes;
  for (const auto& [name, dim] : vocabulary.tensors) sizes.insert(state.find(name)->shape[dim]);
  const std::int64_t configured = configured_rows(registry, state.config);
  if (sizes.size() != 1 || configured == 0 || sizes.contains(configured)) return;
  const std::int64_t rows = *sizes.begin();
  if (!override_of(overrides, rows_key).is_null()) {
    throw Error(fmt::format("{} cannot be {}", rows_key, configured),
                {.cause = fmt::format("{} has {}", vocabulary.tensors.begin()->first, plural(rows, "row")),
                 .works = rows > configured ? fmt::format("--trim-vocab {}, which leaves out the rest", configured)
                                            : fmt::format("no --set {}", rows_key)});
  }
  if (rows < configured && !may_shrink) {
    throw Error(
        fmt::format("{} has {}, and the config counts {}", vocabulary.tensors.begin()->first, plural(rows, "row"),
                    configured),
        {.where = state.config.origin(),
         .cause = "a last rank's file may be missing, or the config may be another model's",
         .works = fmt::format("all the files, with the config that belongs to them; or --set {}={}", rows_key, rows)});
  }
  replace_config(state, with_key(state.config, rows_key, configured, rows), "the rows that the model has");
}

void settle_tie(StateDict& state, const Registry& registry, const Vocabulary& vocabulary, HeadCopy copy,
                const Data& overrides, Work& work) {
  const StateDict::Tensor* table = state.find(vocabulary.table);
  const StateDict::Tensor* head = state.find(vocabulary.head);
  if (table == nullptr || head == nullptr || table == head || !table->source || !head->source) return;
  if (!have_equal_values(*table, *head, work)) {
    if (override_of(overrides, "tie_word_embeddings") == Data(true)) {
      throw Error(fmt::format("{} cannot be tied to {}", head->name, table->name),
                  {.cause = "their values differ", .works = fmt::format("--drop {}, to go without it", head->name)});
    }
    replace_config(state, untied(registry, state.config), fmt::format("since {} differs from the table", head->name));
    return;
  }
  if (copy == HeadCopy::drop) drop_copy(state, vocabulary.head, vocabulary.table);
}

void drop_copies(StateDict& state, const Vocabulary& vocabulary, Work& work) {
  for (const auto& [name, original] : second_names(state, vocabulary)) {
    const StateDict::Tensor* copy = state.find(name);
    if (copy != nullptr && copy->source && have_equal_values(*copy, *state.find(original), work))
      drop_copy(state, name, original);
  }
}

void add_copies(StateDict& state, const Vocabulary& vocabulary, bool is_head_tied) {
  std::map<std::string, std::string> names = second_names(state, vocabulary);
  if (is_head_tied && !vocabulary.head.empty()) names[vocabulary.head] = vocabulary.table;
  for (const auto& [name, original] : names) {
    if (state.find(name) != nullptr || state.find(original) == nullptr) continue;
    StateDict::Tensor copy = *state.find(original);
    copy.name = name;
    state.tensors.insert(std::ranges::find(state.tensors, true, &StateDict::Tensor::is_training_state),
                         std::move(copy));
    state.account.change(name, fmt::format("a copy of {}, to which it is tied", original));
  }
}

}  // namespace shardwright::huggingface
