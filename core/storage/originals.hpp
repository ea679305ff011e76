// The checkpoints that a command reads: where they lie, and how their files were when it opened them.
#pragma once

#include <filesystem>
#include <set>
#include <shardwright/storage.hpp>
#include <string>
#include <vector>

namespace shardwright {

class Originals {
 public:
  /// A folder, or a lone file, that no output may be, contain or lie inside.
  void add_place(const Location& place) { places_.insert(place); }
  /// A file that is only copied, such as a tokenizer or a log. It may be a link to anywhere.
  void add_copied(const Location& file) { files_.insert(file); }
  /// A file on which the tensors' values depend.
  void add_watched(const Location& file);

  /// How replacing `target` would harm an original; empty if it would not.
  std::string harm_of_writing(const Location& target) const;
  /// The bits that the folders of all the places have.
  std::filesystem::perms common_mode() const;
  /// Differs once a watched file has been written to or replaced, and depends on no path and no machine.
  std::string identity() const;
  void require_unchanged() const;
  /// The same places, kept from harm but free to change.
  Originals unwatched() const;

 private:
  std::set<Location> places_;
  std::set<Location> files_;
  std::set<Location> watched_paths_;
  /// In the order opened, which does not depend on their paths.
  std::vector<std::pair<Location, FileIdentity>> watched_;
};

}  // namespace shardwright
