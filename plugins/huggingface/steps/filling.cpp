#include "filling.hpp"

#include <fmt/format.h>

#include <array>
#include <shardwright/tables.hpp>

#include "../folders/file_names.hpp"
#include "config_keys.hpp"
#include "tokenizer.hpp"

namespace shardwright::huggingface {
namespace {

constexpr std::string_view generation_name = "generation_config.json";
constexpr const char* end_key = "eos_token_id";

/// Whether `own` has files of this set that are not just the base's again. One that is left from the base would
/// override them.
bool has_own(TokenizerSet part, const StateDict& own, const StateDict& base) {
  return std::ranges::any_of(own.files, [&](const SideFile& side) {
    return tokenizer_set_of(side.name) == part &&
           (base.file(side.name) == nullptr || !same_bytes(side, *base.file(side.name)));
  });
}

std::vector<SideFile> gap_fillers(const StateDict& own, const StateDict& base) {
  std::vector<TokenizerSet> taken;
  for (const TokenizerSet part : {TokenizerSet::vocabulary, TokenizerSet::settings}) {
    if (has_own(part, own, base)) taken.push_back(part);
  }
  if (has_chat_template(own)) taken.push_back(TokenizerSet::chat_template);
  std::vector<SideFile> files = base.files;
  std::erase_if(files, [&](const SideFile& side) {
    return own.file(side.name) != nullptr || contains(taken, tokenizer_set_of(side.name));
  });
  return files;
}

Data::List ids_in(const Data& ids) { return ids.is_list() || ids.is_null() ? ids.as_list() : Data::List(1, ids); }

/// `generate` goes by this file alone. `ids` come first in it, and take the place of those that are `outdated`.
void put_generation_ids(StateDict& state, const char* key, const Data& ids, const Data& outdated) {
  Data generation = read_json(state, generation_name);
  if (generation.is_null()) return;
  Data::List all = ids_in(ids);
  for (const Data& id : key == std::string_view(end_key) ? ids_in(generation[key]) : Data::List()) {
    if (!contains(all, id) && !contains(ids_in(outdated), id)) all.push_back(id);
  }
  const Data value = all.size() == 1 ? all.front() : Data(all);
  if (std::ranges::is_permutation(all, ids_in(generation[key]))) return;
  state.account.change(fmt::format("{}: {}", generation_name, key),
                       fmt::format("{} becomes {}, as the model was trained", generation[key].json(), value.json()));
  generation.set(key, value);
  write_json(state, generation_name, generation);
}

/// With the base's end token, a model that was taught another would never stop.
void follow_end_token(StateDict& state, const StateDict& own, const StateDict& base, bool has_base_config) {
  const std::string token = end_token(own);
  const auto id = token.empty() || token == end_token(base) ? std::nullopt : token_id(state, token);
  if (!id) return;
  if (has_base_config && !state.config.is_null()) {
    const Data::Table leaves = leaves_of(state.config);
    const auto old =
        std::ranges::find_if(leaves, [](const Data::Entry& leaf) { return last_key(leaf.first) == end_key; });
    const Data before = old == leaves.end() ? Data() : old->second;
    if (!contains(ids_in(before), Data(*id)))
      replace_config(state, with_key(state.config, end_key, before, *id), "the tokenizer's end token");
  }
  if (own.file(generation_name) == nullptr) put_generation_ids(state, end_key, *id, {});
}

/// A library leaves out the keys that have their defaults, so the base must not fill those. A few keys that someone
/// wrote by hand, or a trainer's own settings, are no such config.
bool is_whole_config(const Data& own, const Data& base) {
  if (!own.has("model_type") || base.is_null() || own["model_type"] != base["model_type"]) return own.has("model_type");
  std::int64_t balance = 0;
  for (const auto& [key, value] : base.as_table()) {
    if (value.is_number() || value.is_table()) balance += own.has(key) ? 1 : -1;
  }
  return balance >= 0;
}

/// A key of the config beside an adapter that the model's does not bear out; empty if there is none.
std::string changed_key(const Data& trained, const Data& model) {
  constexpr std::array incidental{"transformers_version", "_name_or_path", "use_cache",    "dtype",       "torch_dtype",
                                  "architectures",        "bos_token_id",  "eos_token_id", "pad_token_id"};
  const Data::Table given = leaves_of(model);
  for (const auto& leaf : leaves_of(trained)) {
    const std::string_view key = last_key(leaf.first);
    if (contains(incidental, key) || leaf.first.starts_with("quantization_config") || leaf.second.is_null() ||
        leaf.second == Data("default"))
      continue;
    const auto has_key = [&](const Data::Entry& other) { return last_key(other.first) == key; };
    const auto has_value = [&](const Data::Entry& other) {
      return has_key(other) &&
             (other.second.is_number() && leaf.second.is_number() ? other.second.as_real() == leaf.second.as_real()
                                                                  : other.second == leaf.second);
    };
    // A later version spells out defaults, but none for scaling positions.
    if (std::ranges::none_of(given, has_value) &&
        (std::ranges::any_of(given, has_key) ||
         (leaf.first.starts_with("rope_") && key != "rope_theta" && key != "type")))
      return leaf.first;
  }
  return {};
}

}  // namespace

bool fill_gaps(StateDict& state, const StateDict& base) {
  const StateDict own = state;
  for (const SideFile& side : gap_fillers(own, base)) {
    if (side.name.starts_with("adapter_")) continue;
    state.files.push_back(side);
    state.account.change(side.name, "taken from the base");
  }
  for (const Account::Objection& objection : base.account.objections) {
    if (own.file(objection.name) == nullptr) state.account.objections.push_back(objection);
  }
  for (const auto& [name, why] : base.account.left_out) {
    if (why.starts_with("the base's weights")) state.account.leave_out("the base's " + name, why);
  }
  const bool has_base_config = !is_whole_config(own.config, base.config) && !base.config.is_null();
  if (own.config.is_null()) {
    state.config = base.config;
  } else if (has_base_config) {
    replace_config(state, overlaid(base.config, own.config), "from the base");
  }
  for (const char* key : {"bos_token_id", end_key, "pad_token_id"}) {
    if (own.file(generation_name) == nullptr && own.config.has(key) && own.config[key] != base.config[key])
      put_generation_ids(state, key, own.config[key], base.config[key]);
  }
  follow_end_token(state, own, base, !own.config.has(end_key));
  return has_base_config;
}

void take_adapter_files(StateDict& state, const StateDict& adapter) {
  // A loader would put an adapter that lies beside the weights on top of the folded one.
  std::erase_if(state.files, [&](const SideFile& side) {
    if (!side.name.starts_with("adapter_")) return false;
    state.account.object(side.name, "it belongs to an adapter beside the model, and another is being folded in");
    return true;
  });
  StateDict own;
  for (const SideFile& side : adapter.files) {
    const bool is_its_own =
        side.name == adapter_config_name || side.name == config_name ||
        (!loader_reads(side.name) && !is_weights_file(side.name) && state.file(side.name) != nullptr);
    if (side.name == config_name && !changed_key(adapter.config, state.config).empty()) {
      const std::string key = changed_key(adapter.config, state.config);
      state.account.object(
          "adapter/config.json",
          fmt::format("it has another {} than the model's, so the adapter may have been trained with that", key),
          fmt::format("--set {}=VALUE, with its value", key));
    } else if (side.name.find("trainable") != std::string::npos && is_weights_file(side.name)) {
      state.account.object(
          side.name, "it holds tensors of the model that were trained with the adapter, and they are not folded in",
          "a model that has those tensors, as the trainer's own script makes it");
    } else if (is_its_own) {
      state.account.leave_out("the adapter's " + side.name, "it describes the adapter, which is folded in");
    } else {
      own.files.push_back(side);
    }
  }
  const StateDict base{.tensors = {}, .config = {}, .files = state.files, .metadata = {}, .account = {}};
  state.files = gap_fillers(own, base);
  for (const SideFile& side : base.files) {
    if (state.file(side.name) == nullptr && own.file(side.name) == nullptr)
      state.account.leave_out(side.name, "the adapter's tokenizer takes its place");
  }
  for (const SideFile& side : own.files) {
    state.files.push_back(side);
    if (base.file(side.name) == nullptr || !same_bytes(side, *base.file(side.name)))
      state.account.change(side.name, "taken from the adapter");
  }
  for (const auto& [name, why] : adapter.account.left_out) state.account.leave_out("the adapter's " + name, why);
  for (const Account::Objection& objection : adapter.account.objections) state.account.objections.push_back(objection);
  follow_end_token(state, own, base, true);
}

}  // namespace shardwright::huggingface
