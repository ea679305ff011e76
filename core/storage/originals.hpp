// The checkpoints that a command reads: where they lie, and how their files were when it opened them.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <set>
#include <shardwright/storage.hpp>
#include <string>
#include <vector>

namespace shardwright {

class Originals {
 public:
  /// What is known of a file that holds tensors.
  struct Weights {
    /// What it is to its checkpoint.
    std::string role;
    std::int64_t size_bytes = 0;
    /// Not an adapter's, or a release's.
    bool is_model = false;
    /// As FileIdentity::contents, if the file itself says.
    std::string contents;
  };

  struct Watched {
    /// Empty if neither the file nor its storage has a name for them.
    const std::string& contents() const {
      return weights && !weights->contents.empty() ? weights->contents : seen.contents;
    }

    Location file;
    FileIdentity seen;
    /// Not set for a config.
    std::optional<Weights> weights;
    /// Of its bytes, if they have passed through already.
    std::string hash{};
  };

  /// While one lives, a copied file that this thread reads as a text is watched from then on. Whatever a job parses
  /// may decide its values, and the file need not be in the output.
  class Parsing {
   public:
    explicit Parsing(Originals& originals);
    ~Parsing();
    Parsing(const Parsing&) = delete;
    Parsing& operator=(const Parsing&) = delete;

    /// Returns what `read` does, which is all of the file.
    static std::string through(const Location& file, const std::function<std::string()>& read);

   private:
    Originals* outer_;
  };

  /// A folder, or a lone file, that no output may be, contain or lie inside.
  void add_place(const Location& place) { places_.insert(place); }
  /// A file that is only copied, such as a log, unless the job parses it. It may be a link to anywhere.
  void add_copied(const Location& file) { files_.insert(file); }
  /// A file on which the tensors' values depend.
  void add_watched(const Location& file, std::optional<Weights> weights = {});
  /// In the order opened, which does not depend on their paths.
  const std::vector<Watched>& watched() const { return watched_; }

  /// How replacing `target` would harm an original; empty if it would not.
  std::string harm_of_writing(const Location& target) const;
  /// The bits that the folders of all the places have.
  std::filesystem::perms common_mode() const;
  /// Differs once a watched file has been written to or replaced, and depends on no path and no machine.
  std::string identity() const;
  void require_unchanged() const;
  /// The same for this machine's files alone. Each read of a distant one is pinned anyway.
  void require_unchanged_here() const;
  /// The same places, kept from harm but free to change.
  Originals unwatched() const;

 private:
  std::set<Location> places_;
  std::set<Location> files_;
  std::set<Location> watched_paths_;
  std::vector<Watched> watched_;
};

}  // namespace shardwright
