#include "checkpoint/namings/renaming.hpp"

#include <fmt/format.h>

#include <map>
#include <set>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "checkpoint/namings/name_pattern.hpp"

namespace shardwright {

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
      if (tensor.name != old_names.back()) checkpoint.account.change(old_names.back(), "renamed by [[rename]]");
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
