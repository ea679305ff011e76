// torch's distributed checkpoint (DCP): a pickled .metadata, and files in which each chunk is a torch.save archive.
#pragma once

#include <shardwright/location.hpp>

#include "gatherer.hpp"

namespace shardwright::distcp {

inline constexpr const char* metadata_name = ".metadata";

/// Whether a folder has the metadata of a coordinated save, or of its ranks' own saves.
bool has_metadata(const Location& folder);

/// Whether the metadata has `text` in it, as part of an item's name for one. It is searched, and not parsed.
bool mentions(const Location& folder, std::string_view text);

/// Given an item's name and the path recorded for it, returns the path to list it under, or nothing to pass it over.
using Select = std::function<std::optional<StatePath>(const std::string& name, StatePath recorded)>;

void read(Gatherer& gatherer, const Select& select);

/// A piece for each box that a rank holds and no lower rank does: DCP stores no element twice.
/// Each piece's `file` is its rank.
std::vector<Piece> disjoint_boxes(const Plan& plan, const PlannedTensor& tensor);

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
};

void describe(const Checkpoint& output, const std::string& below, const Extras& extras, const Format::Emit& emit);

}  // namespace shardwright::distcp
