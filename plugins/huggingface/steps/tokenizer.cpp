#include "tokenizer.hpp"

#include <functional>
#include <shardwright/error.hpp>
#include <shardwright/files.hpp>
#include <shardwright/limits.hpp>
#include <shardwright/text.hpp>

namespace shardwright::huggingface {
namespace {

constexpr std::size_t max_id_digits = 12;
constexpr std::int64_t max_settings_bytes = 200'000;

using TokenVisitor = std::function<void(const std::string& token, std::int64_t id)>;

/// A file that is no table says nothing.
Data tokenizer_table(const StateDict& state, std::string_view name) {
  const SideFile* side = state.file(name);
  if (side == nullptr) return {};
  try {
    // A vocabulary has too many values to give each its origin. Settings may hold Python's Infinity.
    if (side->size_bytes <= max_settings_bytes || !side->literal.empty()) return read_json(state, name);
    Data contents = parse_json(read_text_file(side->source, max_json_bytes), side->source.string());
    return contents.is_table() ? contents : Data();
  } catch (const Error&) {
    return {};  // It is carried as it is, and its own library will say what is wrong with it.
  }
}

/// A token is its text, or a table with that as its `content`.
std::string text_of_token(const Data& token) {
  const Data& text = token.is_table() ? token["content"] : token;
  return text.is_text() ? text.as_text() : "";
}

/// A table of ids, or a list of [token, score] in the order of the ids.
void visit_vocabulary(const Data& vocabulary, const TokenVisitor& visit) {
  if (vocabulary.is_table()) {
    for (const auto& [token, id] : vocabulary.as_table()) {
      if (id.is_int()) visit(token, id.as_int());
    }
  } else if (vocabulary.is_list()) {
    std::int64_t id = 0;
    for (const Data& entry : vocabulary.as_list())
      visit(entry.is_list() && !entry.as_list().empty() ? text_of_token(entry.as_list().front()) : "", id++);
  }
}

void for_each_token(const StateDict& state, const TokenVisitor& visit) {
  const Data whole = tokenizer_table(state, "tokenizer.json");
  if (whole["model"].is_table()) visit_vocabulary(whole["model"]["vocab"], visit);
  if (whole.is_null()) visit_vocabulary(tokenizer_table(state, "vocab.json"), visit);
  visit_vocabulary(tokenizer_table(state, "added_tokens.json"), visit);
  for (const Data& token : whole["added_tokens"].is_list() ? whole["added_tokens"].as_list() : Data::List()) {
    if (token.is_table() && token["id"].is_int()) visit(text_of_token(token), token["id"].as_int());
  }
  const Data added = tokenizer_table(state, "tokenizer_config.json")["added_tokens_decoder"];
  for (const auto& [id, token] : added.is_table() ? added.as_table() : Data::Table()) {
    if (is_digits(id) && id.size() <= max_id_digits) visit(text_of_token(token), std::stoll(id));
  }
}

std::string special_token(const StateDict& state, std::string_view key) {
  const std::string token = text_of_token(tokenizer_table(state, "tokenizer_config.json")[key]);
  return token.empty() ? text_of_token(tokenizer_table(state, "special_tokens_map.json")[key]) : token;
}

}  // namespace

std::int64_t token_count(const StateDict& state) {
  std::int64_t highest = -1;
  for_each_token(state, [&](const std::string& /*token*/, std::int64_t id) { highest = std::max(highest, id); });
  return std::min(highest, std::numeric_limits<std::int64_t>::max() - 1) + 1;
}

std::string end_token(const StateDict& state) { return special_token(state, "eos_token"); }
std::string pad_token(const StateDict& state) { return special_token(state, "pad_token"); }

std::optional<std::int64_t> token_id(const StateDict& state, const std::string& token) {
  std::optional<std::int64_t> found;
  for_each_token(state, [&](const std::string& text, std::int64_t id) {
    if (text == token) found = id;
  });
  return found;
}

bool has_chat_template(const StateDict& state) {
  return std::ranges::any_of(state.files,
                             [](const SideFile& side) { return side.name.starts_with("chat_template."); }) ||
         tokenizer_table(state, "tokenizer_config.json").has("chat_template");
}

}  // namespace shardwright::huggingface
