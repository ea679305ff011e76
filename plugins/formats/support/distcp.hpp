// torch's distributed checkpoint (DCP): a pickled .metadata, and files in which each chunk is a torch.save archive.
#pragma once

#include <shardwright/location.hpp>

#include "gatherer.hpp"

namespace shardwright::distcp {

inline constexpr const char* metadata_name = ".metadata";

/// Whether a folder has the metadata of a coordinated save, or of its ranks' own saves.
bool has_metadata(const Location& folder);

/// Those of `words` that are in the name of any item. The metadata is searched, and not parsed.
std::set<std::string_view> mentioned(const Location& folder, const std::vector<std::string_view>& words);

/// Given an item's name and the path recorded for it, returns the path to list it under, or nothing to pass it over.
using Select = std::function<std::optional<StatePath>(const std::string& name, StatePath recorded)>;

void read(Gatherer& gatherer, const Select& select);

/// Adds the plan's tensors, with a piece for each box that a rank holds and no lower rank does: DCP stores no element
/// twice. Each piece's `file` is its rank.
void add_disjoint_boxes(const Plan& plan, Checkpoint& output);

/// Where a box starts.
Shape offsets_of(const Region& box);

/// One file for each rank, in the subfolder `below`, which is empty or ends in a slash.
void arrange(const Plan& plan, const std::string& below, Checkpoint& output);

struct Extras {
  /// Further names of tensors, which cost no space.
  std::map<std::string, std::string> aliases{};
  /// Values that are no tensors: the bytes that torch.save writes for each, and the names of the items that hold it.
  std::vector<std::pair<std::string, std::vector<std::string>>> values{};
  /// A tensor that is left out of the metadata.
  std::string unlisted{};
  /// Where a tensor lies in the state, by its name. By default the output's entries say.
  std::function<StatePath(const std::string&)> path_of{};
};

void describe(const Checkpoint& output, const std::string& below, const Extras& extras, const Format::Emit& emit);

}  // namespace shardwright::distcp
