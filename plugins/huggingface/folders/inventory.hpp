// Accounts for every entry of a model's folders: each is the checkpoint's own, a side file, left out for a reason, or
// an objection. Every way of opening a model ends here (docs/files.md).
#pragma once

#include <shardwright/finder.hpp>

#include "copies.hpp"
#include "file_names.hpp"

namespace shardwright::huggingface {

/// Why the weights of a base's model stay behind. The reason for its further weights starts with "the base's weights".
inline constexpr const char* replaced_by_checkpoint = "the checkpoint takes the place of these weights";

/// How much of a folder goes with the weights.
enum class Scope : std::uint8_t {
  /// The model's own folder.
  model,
  /// A folder around the step that is read. It fills gaps with what a loader reads.
  run,
  /// The folder of a file that was named alone, which may hold anything.
  lone_file,
  /// The folder of a base, whose weights are not wanted.
  base
};

struct Premises {
  /// The path that the user gave. Names in the account start there, and links must stay there.
  Location given;
  /// Innermost first: of two files with one name, the earlier is taken.
  std::vector<std::pair<Location, Scope>> folders;
};

/// Fills in the checkpoint's side files and account. The side files that its format listed stay, links permitting.
/// An objection has the name that its file would have in an output.
void take_inventory(Checkpoint& checkpoint, const Premises& premises, const FileChoices& choices,
                    const HeaderReader& read);

}  // namespace shardwright::huggingface
