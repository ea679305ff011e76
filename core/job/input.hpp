// The checkpoint that a command works on.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "formats/translation.hpp"
#include "job/context.hpp"
#include "plan/planner.hpp"
#include "transfer/stored_source.hpp"

namespace shardwright {

/// What becomes of an adapter.
enum class Joining : std::uint8_t { attach, fold };

class Input {
 public:
  /// Opens the model that the setting `key` names.
  Input(const Context& context, std::string_view key, ReadOptions options = {});

  /// As the user wrote it.
  const std::string& label() const { return label_; }
  /// Whether an earlier step of this job wrote it, and so has already made the job's changes.
  bool is_output() const { return is_output_; }
  const std::filesystem::path& path() const { return path_; }
  const std::string& format() const { return format_; }
  const Checkpoint& checkpoint() const { return open_->checkpoint; }
  const std::shared_ptr<const OpenCheckpoint>& open() const { return open_; }
  /// One for each of the checkpoint's tensors.
  const std::vector<std::shared_ptr<const StoredSource>>& sources() const { return sources_; }

  /// What the checkpoint holds besides the model. None of it is among the checkpoint's tensors.
  const TrainingState& training_state() const { return *state_; }
  /// One for each of its items, valid as long as this is. Throws if one cannot be read.
  std::vector<std::shared_ptr<const StoredSource>> training_sources() const;
  const Translation& translation() const { return translation_; }

  /// Null if there is none.
  Data config() const;
  /// The job's, else config.json's, else the one that it was split by. Empty if none is known.
  std::string family() const;
  /// Says which files are missing; empty if none is.
  std::string absence() const;
  void require_weights() const;
  /// Throws if a file of this checkpoint, or of another that the command has opened, is no longer as it was.
  void require_unchanged() const { context_.originals.require_unchanged(); }

  Model model(const std::string& family, const std::vector<Rule>& rules) const;
  /// Cut as the job says.
  PlannedModel plan() const;
  /// The same, but a job that names no layout gets the checkpoint's own.
  PlannedModel plan_or_stored() const;
  /// On one rank, ready to run, with nothing rounded. `usual_family` serves if it has none of its own.
  PlannedModel plan_uncut(const std::string& usual_family, bool with_mutators, Joining joining) const;
  /// If no family has the model type, tells the user, and names the closest.
  void note_unknown_type() const;
  /// Every tensor whole. This needs neither a family nor a config.
  PlannedModel plan_whole() const;

 private:
  /// Makes a Hugging Face model of what the format found, as far as the job asks and the config allows.
  void prepare(std::string_view key, Checkpoint& checkpoint);

  const Context& context_;
  ReadOptions options_;
  std::shared_ptr<TrainingState> state_;
  Translation translation_;
  std::string label_;
  bool is_output_ = false;
  std::filesystem::path path_;
  std::string format_;
  std::shared_ptr<const OpenCheckpoint> open_;
  std::vector<std::shared_ptr<const StoredSource>> sources_;
};

}  // namespace shardwright
