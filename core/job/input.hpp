// The checkpoint that a command works on: opened, made a state dict, and taken through the steps that need no plan.
#pragma once

#include <exception>
#include <filesystem>
#include <memory>
#include <shardwright/state_dict.hpp>
#include <string>

#include "checkpoint/context.hpp"
#include "checkpoint/namings/translation.hpp"
#include "checkpoint/vocabulary_rows.hpp"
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
  /// A setting that says how to read. The job's are for its own models. What a step wrote gets only the next step's
  /// own.
  const Data& setting(std::string_view name) const;
  const std::filesystem::path& path() const { return path_; }
  const std::string& format() const { return format_; }
  /// Its own files, and the model's tensors as they lie in them.
  const Checkpoint& checkpoint() const { return open_->checkpoint; }
  const std::shared_ptr<const OpenCheckpoint>& open() const { return open_; }
  /// All that reads those files, and so can find damage.
  const std::vector<std::shared_ptr<const StoredSource>>& sources() const { return sources_; }
  const Translation& translation() const { return translation_; }
  /// Where the model's tensors lay in a trainer's nested state; empty at the top.
  const Data::List& model_path() const { return training_.model_path; }
  bool has_training_state() const { return !training_.items.empty(); }

  /// Every row that is stored, under the model's names, with what the user named: the base, keys, tensors to drop.
  const StateDict& opened() const { return opened_; }
  /// The same without padding or a copy of a tied table, and with a config that describes it.
  const StateDict& state() const { return state_; }
  /// The config.json that lies with it, as it is. Null if there is none.
  const Data& own_config() const { return own_config_; }
  bool has_base_config() const { return has_base_config_; }
  /// The names and shapes in the base's headers, without sources. Empty if it has no weights that can be read.
  StoredParameters base_tensors() const;
  /// That of state(). Throws if it cannot be read.
  Data config() const;
  /// The job's, else config.json's, else the one that it was split by. Empty if none is known.
  std::string family() const;
  /// Of this model, or of what a job makes of it.
  Vocabulary vocabulary(const StateDict& state) const;
  /// The tensors that a cast must leave alone.
  std::set<std::string> precise_tensors() const;
  /// The job's adapter; null if it has none, or if an earlier step has folded it in.
  const Input* adapter() const;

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
  std::string family_for(const Data& config, const Checkpoint& checkpoint) const;
  /// Empty where family() would throw. Steps that only take its advice must not fail for it.
  std::string likely_family(const Data& config, const Checkpoint& checkpoint) const;
  std::vector<std::string> expected_names(const Checkpoint& checkpoint) const;
  void open_files(const Checkpoint& checkpoint, const ReadOptions& options);
  void name_tensors(Checkpoint& checkpoint);
  void open_tensors(ReadOptions options);
  void take_steps();

  const Context& context_;
  std::string key_;
  std::string label_;
  bool is_output_ = false;
  std::filesystem::path path_;
  std::string format_;
  TrainingState training_;
  Translation translation_;
  std::shared_ptr<const OpenCheckpoint> open_;
  std::vector<std::shared_ptr<const StoredSource>> sources_;
  Data own_config_;
  /// Why the config cannot be read. Whole tensors can be moved about without it.
  std::exception_ptr config_problem_;
  bool has_base_ = false;
  bool has_base_config_ = false;
  StateDict opened_;
  StateDict state_;
  mutable std::unique_ptr<const Input> adapter_;
};

}  // namespace shardwright
