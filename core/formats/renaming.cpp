#include "formats/renaming.hpp"

#include <fmt/format.h>

#include <array>
#include <shardwright/error.hpp>

#include "base/text.hpp"
#include "formats/name_pattern.hpp"

namespace shardwright {
namespace {

constexpr std::array wrappers{"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module",
                              "_forward_module"};

std::string unwrapped(const std::string& name, std::set<std::string>& removed) {
  std::vector<std::string> parts = split(name, '.');
  for (std::size_t p = parts.size() - std::min<std::size_t>(parts.size(), 1); p-- > 0;) {
    if (!contains(wrappers, parts[p])) continue;
    removed.insert("`" + parts[p] + ".`");
    parts.erase(parts.begin() + static_cast<std::ptrdiff_t>(p));
  }
  return join(parts, ".");
}

}  // namespace

std::string strip_wrappers(Checkpoint& checkpoint, TrainingState& state) {
  std::set<std::string> removed;
  std::set<std::string> names;
  for (const StoredTensor& tensor : checkpoint.tensors) {
    if (!names.insert(unwrapped(tensor.name, removed)).second)
      return fmt::format("wrappers stay in the names, since {} would take another tensor's", tensor.name);
  }
  for (StoredTensor& tensor : checkpoint.tensors) tensor.name = unwrapped(tensor.name, removed);
  for (auto& [tensor, entry, owner] : state.items) {
    for (Data& key : entry.path) key = key.is_text() ? Data(unwrapped(key.as_text(), removed)) : key;
    tensor.name = dotted(entry.path);
  }
  return removed.empty() ? "" : fmt::format("stripped {} from the names", join({removed.begin(), removed.end()}));
}

void rename_tensors(Checkpoint& checkpoint, TrainingState& state, const Data& entries, bool is_required) {
  if (entries.is_table())
    throw Error("[rename] must have two pairs of brackets",
                {.where = entries.origin(), .works = "[[rename]], with `from` and `to`"});
  for (const Data& entry : entries.as_list()) {
    entry.allow_only({"from", "to"});
    const std::vector<NamePattern> from = NamePattern::all_in(entry.at("from"));
    entry.at("to").as_text();
    const NamePattern to = NamePattern::all_in(entry["to"]).front();
    std::map<std::string, std::string> new_names;
    std::set<std::string> taken;
    std::vector<std::string> old_names;
    bool matches = false;
    for (StoredTensor& tensor : checkpoint.tensors) {
      old_names.push_back(tensor.name);
      for (const NamePattern& pattern : from) {
        const auto captures = pattern.match(old_names.back());
        if (!captures) continue;
        if (std::ranges::any_of(to.holes(), [&](const std::string& hole) { return !captures->contains(hole); }))
          throw Error("`to` has a wildcard that `from` lacks", {.where = entry["to"].origin()});
        tensor.name = to.fill(*captures);
        matches = true;
        break;
      }
      new_names[old_names.back()] = tensor.name;
      if (!taken.insert(tensor.name).second)
        throw Error(fmt::format("two tensors would have the name {}", tensor.name), {.where = entry.origin()});
    }
    if (!matches && is_required) {
      throw Error(fmt::format("no tensor's name matches {}", entry["from"].json()),
                  {.where = entry["from"].origin(),
                   .works = "a pattern for names such as " + some_of(fold_numbered(old_names))});
    }
    for (TrainingState::Item& item : state.items) {
      if (item.owner && new_names.contains(item.owner->parameter)) item = item.moved(new_names[item.owner->parameter]);
    }
  }
}

}  // namespace shardwright
