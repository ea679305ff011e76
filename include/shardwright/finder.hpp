// How models lie in folders: what a name stands for, which step of a run is meant, and which files go with the weights
// (docs/files.md). The shipped one follows Hugging Face's libraries.
#pragma once

#include <functional>
#include <shardwright/format.hpp>
#include <shardwright/registry.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace shardwright {

/// What the host itself puts in an output: the native format's manifest, the file that names the job in other formats,
/// and the start of the name of a folder in which replaced files wait.
inline constexpr std::string_view manifest_name = "shardwright.json";
inline constexpr std::string_view job_file_name = ".shardwright-job";
inline constexpr std::string_view aside_prefix = ".replaced-";

/// What the user asked for, of the files that would not travel by themselves.
struct FileChoices {
  bool follows_links = false;
  /// Shell patterns for names below the model's folder.
  std::vector<std::string> keep{};
};

struct Discovered {
  std::string format;
  /// With its side files, and an account of all else in its folders.
  Checkpoint checkpoint;
  /// Says which step was taken, and which of its parts are missing; may be empty.
  std::string note;
};

/// An output that a job is about to write.
struct Incoming {
  Location target;
  /// The setting that names the target.
  std::string where;
  /// The input as the user wrote it, and the folder that it lies in.
  std::string label;
  Location source;
  const Plan& plan;
  const std::vector<SideFile>& side_files;
  /// The files of weights of all ranks, by their names below the target.
  std::vector<std::string> weights;
  /// They take work to find out, so call this only if it matters.
  std::function<std::vector<std::string>()> indexes;
  /// Its files take the place of a checkpoint's one by one, and all else in the folder stays.
  bool is_share = false;
};

/// What is at an output's place already, by the names below it.
struct Occupant {
  /// The weights, indexes and side files of the one checkpoint that a job may replace. Empty if there is none.
  std::vector<std::string> own{};
  /// What must not be deleted with it. A folder that has only such files is given as a whole, with a closing slash.
  std::vector<std::string> others{};
  /// For a share: those of the others that are steps of a training run, and those that would pass for the new weights.
  std::vector<std::string> steps{};
  std::vector<std::string> further_weights{};
};

class SHARDWRIGHT_API Finder : public Extension {
 public:
  static constexpr std::string_view category = "finder";

  ~Finder() override;

  /// The place that a user means by MODEL, which may be no path. Throws if there is none.
  virtual Location locate(const Registry& registry, const std::string& name, const Location& base,
                          const std::string& where) const = 0;
  /// The command that fetches the rest of a model that is only partly here; empty if there is none.
  virtual std::string download_command(const Location& folder) const = 0;

  /// Reads the checkpoint that is meant by a folder or a file, and accounts for every entry around it.
  virtual Discovered discover(const Registry& registry, const Location& path, const FileChoices& choices) const = 0;
  /// Only the side files of a model that serves as a base, each with its source. Its weights are never opened, so a
  /// config and a tokenizer alone will do. A lone JSON file is taken for the config.
  virtual Checkpoint discover_base(const Location& path, const FileChoices& choices) const = 0;
  /// Whether a file of this name is opened as the model is loaded, and so is surely no tensor.
  virtual bool loader_reads(std::string_view name) const = 0;

  /// Throws if nothing of this kind may be written there. The host asks before it writes anything.
  virtual void guard_place(const Registry& registry, const Incoming& output) const = 0;
  /// Throws if what is there now may not give way to this output, even with `--force`.
  virtual void guard_contents(const Registry& registry, const Incoming& output) const = 0;
  /// What it cannot show to be the checkpoint's is among the others. A damaged checkpoint is still one.
  virtual Occupant occupant_of(const Registry& registry, const Incoming& output) const = 0;
};

/// The format that is surest of a place, and how sure it is. The name is empty if none knows it.
SHARDWRIGHT_API std::pair<std::string, int> surest_format(const Registry& registry, const Location& path);
/// Format::read(), with errors that name the plugin. Also throws if different jobs wrote the files.
SHARDWRIGHT_API Checkpoint read_checkpoint(const Registry& registry, const std::string& format, const Location& path);

/// Whether the host wrote this file under this name, below some output. False where files cannot be marked.
SHARDWRIGHT_API bool was_written_as(const Location& file, const std::string& name);
/// How writing `target` would harm `source`, as in "it contains the source, runs/7"; empty if they do not meet.
SHARDWRIGHT_API std::string harm_to(const Location& source, const Location& target);
/// Advises a name that is free: beside a checkpoint or a file, and inside any other folder.
SHARDWRIGHT_API std::string another_output(const Location& target, bool holds_checkpoint);
/// Whether something other than an empty folder is there.
SHARDWRIGHT_API bool is_occupied(const Location& place);

}  // namespace shardwright
