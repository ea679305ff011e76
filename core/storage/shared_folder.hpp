// A folder that several machines fill, each with its own ranks. It never holds the ranks of two jobs.
#pragma once

#include <functional>
#include <shardwright/finder.hpp>
#include <shardwright/storage.hpp>
#include <shardwright/work.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace shardwright {

/// The share of a job that publishes all its files one by one.
inline constexpr std::string_view all_ranks = "ranks-all";

/// An empty folder is not renamed over if that would leave the user's shell in a deleted one, take it from its owner,
/// or be forbidden.
bool must_be_filled_in_place(const Location& target);

/// Where replaced checkpoints wait for the last new rank.
std::vector<Location> folders_set_aside(const Location& target);

struct Share {
  Location target;
  /// This machine's files, in order. The first is an index that no other job writes alike.
  std::vector<std::string> names;
  /// The files of weights of all ranks.
  std::vector<std::string> weights;
  /// Looks at what is in the target now.
  std::function<Occupant()> occupant;
  bool is_forced = false;
};

/// Moves a share's files into the target.
///
/// Another job's checkpoint is refused. If forced, and the storage can, it is set aside as a whole before the first
/// new file arrives, and the machine that brings the last new file deletes it.
void publish_share(OutputDraft& draft, const Share& share, Work& work);

}  // namespace shardwright
