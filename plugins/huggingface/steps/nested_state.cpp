#include "nested_state.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

namespace shardwright::huggingface {
namespace {

constexpr std::array usual_keys{"model", "state_dict", "module", "model_state_dict", "model_state", "net"};

std::string text_of(const Data& key) { return key.is_text() ? key.as_text() : key.json(); }

bool mentions(const Data::List& path, std::string_view word) {
  return std::ranges::any_of(path, [&](const Data& key) {
    return std::ranges::any_of(split(lower(text_of(key)), '_'),
                               [&](const std::string& part) { return part.starts_with(word); });
  });
}

/// The dicts that hold tensors and are no optimizer's, by dotted path. The top one's is empty.
using States = std::map<std::string, Data::List>;

struct Survey {
  States states;
  /// Those whose keys are a module's dotted names, and not counters or the like.
  States dotted_states;
};

Survey survey(const Checkpoint& checkpoint) {
  Survey found;
  for (const StoredTensor& tensor : checkpoint.tensors) {
    const auto entry = checkpoint.entries.find(tensor.name);
    const bool is_nested = entry != checkpoint.entries.end();
    if (is_nested && entry->second.is_opaque) continue;
    Data::List path = is_nested ? entry->second.path : Data::List(1, tensor.name);
    const bool is_dotted = contains(text_of(path.back()), '.');
    path.pop_back();
    if (mentions(path, "optim") || (!path.empty() && text_of(path.front()).starts_with("chained"))) continue;
    if (is_dotted) found.dotted_states.emplace(dotted(path), path);
    found.states.emplace(dotted(path), std::move(path));
  }
  return found;
}

std::vector<std::string> names_of(const States& states) {
  std::vector<std::string> names;
  for (const auto& state : states) {
    if (!state.first.empty()) names.push_back(state.first);
  }
  return names;
}

Data::List usual_state(const Checkpoint& checkpoint, const Survey& found) {
  const States& states = found.dotted_states.empty() ? found.states : found.dotted_states;
  std::optional<Data::List> best;
  for (const auto& [name, path] : states) {
    const auto key = std::ranges::find_if(path, [](const Data& one) { return contains(usual_keys, text_of(one)); });
    if (key == path.end()) continue;
    Data::List start(path.begin(), key + 1);
    // {"model": {"state_dict": ...}} is one state, not a module of that name.
    while (start.size() < path.size() && contains(usual_keys, text_of(path[start.size()])))
      start.push_back(path[start.size()]);
    if (!mentions(start, "ema") && (!best || start.size() < best->size())) best = std::move(start);
  }
  if (best) return *best;
  if (states.empty() || states.contains("")) return {};
  if (states.size() == 1) return states.begin()->second;
  throw Error(fmt::format("{} holds several states, and none is called `model`", checkpoint.folder.string()),
              {.works = "--state with one of " + some_of(names_of(states), 12)});
}

/// By the words that trainers use for the keys above a tensor, or for a lone tensor's own.
bool serves_training(const Data::List& path) {
  constexpr std::array sure_starts{"optim", "chained", "callback", "loop"};
  constexpr std::array sure_words{"opt", "ema", "swa", "best"};
  constexpr std::array starts{"sched",   "rng",        "random", "scaler", "loss",  "metric", "history",
                              "sampler", "dataloader", "rerun",  "step",   "epoch", "iter",   "seed"};
  constexpr std::array keys{"state", "train_state", "extra_state", "args", "lr", "amp"};
  const Data::List above(path.begin(), path.end() - (path.size() > 1 ? 1 : 0));
  const auto is_mentioned = [&](const char* start) { return mentions(above, start); };
  const auto has_sure_word = [&](const Data& key) {
    return std::ranges::any_of(split(lower(text_of(key)), '_'),
                               [&](const std::string& word) { return contains(sure_words, word); });
  };
  if (std::ranges::any_of(sure_starts, is_mentioned) || std::ranges::any_of(above, has_sure_word)) return true;
  // A layer is trained, even if it is called `step_embedding`.
  if (const std::string last = split(text_of(path.back()), '.').back(); last == "weight" || last == "bias")
    return false;
  return std::ranges::any_of(starts, is_mentioned) ||
         std::ranges::any_of(above, [&](const Data& key) { return contains(keys, lower(text_of(key))); });
}

bool says_copy(const Data::List& path) {
  constexpr std::array starts{"master", "fp32", "avg", "average", "ref", "backup", "copy", "shadow"};
  const Data::List top(1, path.front());
  return contains(usual_keys, text_of(path.front())) ||
         std::ranges::any_of(starts, [&](const char* start) { return mentions(top, start); });
}

/// Marks the states that hold arrays of numbers and are neither bookkeeping nor the model's tensors again.
void find_weights(const Checkpoint& checkpoint, TrainingState& state) {
  if (state.items.empty()) return;
  std::map<std::string, Shape> model;
  for (const StoredTensor& tensor : checkpoint.tensors) model[tensor.name] = tensor.shape;
  struct Signs {
    bool has_new_values = false;
    bool is_optimizer = false;
  };
  std::map<std::string, Signs> by_top_key;
  const auto is_candidate = [](const TrainingState::Item& item) {
    return !item.entry.is_opaque && !serves_training(item.entry.path);
  };
  for (const TrainingState::Item& item : state.items) {
    Signs& signs = by_top_key[text_of(item.entry.path.front())];
    const std::string last = text_of(item.entry.path.back());
    signs.is_optimizer |= contains(item.entry.path, Data("param_groups")) || last.ends_with("exp_avg");
    const bool is_bytes = item.tensor.dtype == DType::u8;
    // A critic or a teacher has the model's names too, and values of its own.
    const bool is_copy = model.contains(last) && model[last] == item.tensor.shape && says_copy(item.entry.path);
    signs.has_new_values |= is_candidate(item) && !is_bytes && !item.tensor.shape.empty() && !is_copy;
  }
  for (TrainingState::Item& item : state.items) {
    const Signs& signs = by_top_key[text_of(item.entry.path.front())];
    item.is_weight = signs.has_new_values && !signs.is_optimizer && is_candidate(item);
    if (item.is_weight && model.contains(item.tensor.name)) {
      throw Error(fmt::format("the model and a state beside it both have {}", item.tensor.name),
                  {.works = fmt::format("--state {}, to take the model alone", dotted(state.model_path))});
    }
  }
}

}  // namespace

void take_training_state(Checkpoint& checkpoint, TrainingState& state, const Data& chosen, bool is_required) {
  const bool is_recorded = state.is_recorded;
  std::string prefix;
  if (!checkpoint.plan && chosen.is_text() && std::ranges::any_of(checkpoint.tensors, [&](const StoredTensor& tensor) {
        return tensor.name.starts_with(chosen.as_text() + ".");
      })) {
    prefix = chosen.as_text() + ".";
    state.model_path = Data(split(chosen.as_text(), '.')).as_list();
  }
  if (chosen.is_text() && is_required && dotted(state.model_path) != chosen.as_text()) {
    const std::vector<std::string> names =
        is_recorded ? std::vector<std::string>() : names_of(survey(checkpoint).states);
    throw Error(fmt::format("{} has no state `{}`", checkpoint.folder.string(), chosen.as_text()),
                {.where = chosen.origin(), .works = names.empty() ? "no --state" : suggest(chosen.as_text(), names)});
  }
  if (prefix.empty() && !is_recorded && !checkpoint.entries.empty()) {
    state.model_path = usual_state(checkpoint, survey(checkpoint));
    if (!state.model_path.empty()) prefix = dotted(state.model_path) + ".";
  }

  std::vector<StoredTensor> model;
  model.reserve(checkpoint.tensors.size());
  for (StoredTensor& tensor : checkpoint.tensors) {
    const auto found = checkpoint.entries.find(tensor.name);
    const bool has_entry = found != checkpoint.entries.end();
    StateEntry entry = has_entry ? std::move(found->second) : StateEntry{Data::List(1, tensor.name)};
    // A flat name may start as a nested one does, so the path decides unless the user named the prefix.
    const bool is_inside = prefix.empty()
                               ? entry.path.size() == 1 && !(is_recorded && has_entry)
                               : tensor.name.starts_with(prefix) && (entry.path.size() > 1 || chosen.is_text());
    if (entry.is_opaque || !is_inside) {
      state.items.push_back({std::move(tensor), std::move(entry)});
      continue;
    }
    if (!entry.problem.empty()) throw Error(fmt::format("cannot read {}", tensor.name), {.cause = entry.problem});
    tensor.name.erase(0, prefix.size());
    model.push_back(std::move(tensor));
  }
  checkpoint.tensors = std::move(model);
  checkpoint.entries.clear();
  if (!chosen.is_text()) find_weights(checkpoint, state);
}

}  // namespace shardwright::huggingface
