// Which parameter a piece of training state belongs to, and where it lay in the trainer's nested state.

#include <set>
#include <shardwright/tables.hpp>
#include <shardwright/text.hpp>

#include "base/parse.hpp"
#include "checkpoint/native/native.hpp"

namespace shardwright {
namespace {

constexpr const char* entries_key = "training_state";
constexpr std::size_t max_parts_of_name = 32;

std::optional<StateKey> parameter_in(const std::string& name, const std::set<std::string>& parameters) {
  std::vector<std::size_t> starts{0};
  for (std::size_t i = 0; i <= name.size() && starts.size() <= max_parts_of_name; ++i) {
    if (i == name.size() || name[i] == '.') starts.push_back(i + 1);
  }
  for (std::size_t parts = starts.size() - 1; parts > 0; --parts) {
    for (std::size_t first = 0; first + parts < starts.size(); ++first) {
      const std::size_t end = starts[first + parts] - 1;
      if (std::string middle = name.substr(starts[first], end - starts[first]); parameters.contains(middle))
        return StateKey{name.substr(0, starts[first]), std::move(middle), name.substr(end)};
    }
  }
  return std::nullopt;
}

}  // namespace

bool is_hosts_output(const Checkpoint& checkpoint) {
  return checkpoint.plan ||
         std::ranges::any_of(checkpoint.files, [](const StoredFile& file) { return file.job.has_value(); });
}

std::string dotted(const Data::List& path) {
  std::vector<std::string> keys;
  for (const Data& key : path) keys.push_back(key.is_text() ? key.as_text() : key.json());
  return join(keys, ".");
}

TrainingState restore_entries(Checkpoint& checkpoint) {
  if (!checkpoint.plan || !checkpoint.metadata.has(entries_key)) return {};
  const Data recorded = parse_json(checkpoint.metadata.text(entries_key), entries_key);
  for (const bool is_opaque : {false, true}) {
    for (const Data& path : recorded[is_opaque ? "values" : "tensors"].as_list()) {
      if (!path.as_list().empty()) checkpoint.entries[dotted(path.as_list())] = {path.as_list(), is_opaque};
    }
  }
  checkpoint.metadata = without(checkpoint.metadata, {entries_key});
  std::erase_if(checkpoint.plan->tensors,
                [&](const PlannedTensor& tensor) { return checkpoint.entries.contains(tensor.name); });
  return {.items = {}, .model_path = recorded["model"].as_list(), .is_recorded = true};
}

void record_entries(Checkpoint& output) {
  Data recorded;
  for (const auto& [name, entry] : output.entries) {
    if (dotted(entry.path) != name && !recorded.has("model"))
      recorded.set("model", Data::List(entry.path.begin(), entry.path.end() - 1));
  }
  for (const bool is_opaque : {false, true}) {
    Data::List paths;
    for (const auto& [name, entry] : output.entries) {
      if (dotted(entry.path) == name && entry.is_opaque == is_opaque) paths.emplace_back(entry.path);
    }
    if (!paths.empty()) recorded.set(is_opaque ? "values" : "tensors", std::move(paths));
  }
  if (!recorded.is_null()) output.metadata.set(entries_key, recorded.json());
}

StateEntry moved_entry(StateEntry entry, const StateKey& key, const std::string& parameter) {
  for (Data& part : entry.path) {
    const std::size_t at = part.is_text() ? part.as_text().find(key.parameter) : std::string::npos;
    if (at != std::string::npos) part = std::string(part.as_text()).replace(at, key.parameter.size(), parameter);
  }
  if (dotted(entry.path) != key.with(parameter)) entry.path.assign(1, key.with(parameter));
  return entry;
}

TrainingState::Item TrainingState::Item::moved(const std::string& parameter) const {
  Item item{tensor, moved_entry(entry, *owner, parameter), StateKey{owner->before, parameter, owner->after}};
  item.tensor.name = owner->with(parameter);
  return item;
}

void find_owners(const Checkpoint& checkpoint, TrainingState& state) {
  if (state.items.empty()) return;
  std::set<std::string> parameters;
  for (const StoredTensor& tensor : checkpoint.tensors) parameters.insert(tensor.name);
  if (checkpoint.plan) {
    for (const auto& tie : checkpoint.plan->ties) parameters.insert(tie.first);
  }
  for (TrainingState::Item& item : state.items) {
    if (item.is_weight) parameters.insert(item.tensor.name);
  }
  for (TrainingState::Item& item : state.items) {
    if (!item.is_weight) item.owner = parameter_in(item.tensor.name, parameters);
  }
}

}  // namespace shardwright
