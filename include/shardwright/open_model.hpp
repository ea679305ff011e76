// A checkpoint that a job has opened, as a command, a model library, an auditor and an adapter format see it.
#pragma once

#include <cstdint>
#include <map>
#include <shardwright/config.hpp>
#include <shardwright/model.hpp>
#include <shardwright/plan.hpp>
#include <shardwright/state_dict.hpp>
#include <shardwright/work.hpp>
#include <string>
#include <string_view>

namespace shardwright {

/// The name of the one Finder, ModelLibrary, Auditor and AdapterFormat that the host asks. A plugin replaces a shipped
/// one by registering its own under this name.
inline constexpr const char* default_extension = "default";

/// As a naming's name, this leaves the tensors as the trainer stored them.
inline constexpr std::string_view stored_names = "stored";

/// What a naming made of a trainer's tensors.
struct NamingOutcome {
  /// False if the tensors still have the trainer's names.
  bool is_applied = false;
  /// The naming does more than find tied and padded tensors.
  bool renames = false;
  /// There was no config but the one that the stored arguments give.
  bool is_derived = false;
  /// The tensors that the format pads, and the multiple that it padded their rows to; 0 if the files do not say.
  /// They still have all their rows.
  std::map<std::string, std::int64_t> padded;
  /// The stored arguments count the tokens, so the vocabulary is no base's guess.
  bool knows_tokens = false;
  /// If not 0, the padding is not zeros, and under another layout it ended at a multiple of this.
  std::int64_t padding_unit = 0;
};

/// It is valid for the length of the call that is given it, or that opened it.
class SHARDWRIGHT_API OpenModel {
 public:
  virtual const Registry& registry() const = 0;
  virtual Work& work() const = 0;
  /// The job's, in the shape of a job file.
  virtual const Data& settings() const = 0;
  /// A setting that says how to read. The job's are for its own models. What a step wrote gets only the next step's
  /// own.
  virtual const Data& setting(std::string_view name) const = 0;
  /// Whether the job's `drop` names a tensor or a file.
  virtual bool is_dropped(const std::string& name) const = 0;

  /// As the user wrote it.
  virtual const std::string& label() const = 0;
  virtual const Location& path() const = 0;
  /// Its own files, and the model's tensors as they lie in them.
  virtual const Checkpoint& checkpoint() const = 0;
  virtual const NamingOutcome& translation() const = 0;
  /// Every row that is stored, under the model's names, with what the user named: the base, keys, tensors to drop.
  virtual const StateDict& opened() const = 0;
  /// The same after ModelLibrary::conform().
  virtual const StateDict& state() const = 0;
  /// The config that lies with it, as it is. Null if there is none.
  virtual const Data& own_config() const = 0;
  /// That of state(). Throws if it cannot be read.
  virtual Data config() const = 0;

  virtual bool has_base_config() const = 0;
  /// The names and shapes in the base's headers, without sources. None if it has no weights that can be read.
  virtual StateDict base_tensors() const = 0;
  virtual bool is_adapter() const = 0;
  /// The job's adapter; null if it has none, or if an earlier step has folded it in.
  virtual const OpenModel* adapter() const = 0;

  /// The job's, else the config's, else the one that it was split by. Empty if none is known.
  virtual std::string family() const = 0;
  /// The same for any config, and empty where family() would throw. Steps that only take its advice must not fail.
  virtual std::string likely_family(const Data& config) const = 0;

  /// Its module tree as the job would write it: with the job's rules, mutators and cast, and its adapter folded in.
  /// An adapter that is the model itself stays apart from its base.
  virtual Model model() const = 0;
  /// Cuts that as the job says. A job that names no layout gets the checkpoint's own.
  virtual Plan plan_of(const Model& model) const = 0;
  /// The tree that a family makes of it, perhaps with one expert for all like it. Throws if a tensor does not fit.
  virtual Model described_by(const std::string& family) const = 0;

  /// Of this model, or of what a job makes of it.
  Vocabulary vocabulary(const StateDict& state) const {
    return vocabulary_of(registry(), likely_family(state.config), state);
  }

 protected:
  virtual ~OpenModel();
};

}  // namespace shardwright
