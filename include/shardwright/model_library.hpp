// What the library that loads a model expects of its names, its config and its tokenizer. The host knows none of that,
// and asks these two. The shipped ones follow transformers.
#pragma once

#include <cstdint>
#include <shardwright/adapter.hpp>
#include <shardwright/extension.hpp>
#include <shardwright/open_model.hpp>
#include <shardwright/training_state.hpp>
#include <shardwright/view.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace shardwright {

/// What becomes of a stored head that equals the table which the config ties it to.
enum class HeadCopy : std::uint8_t { keep, drop };

/// An arrangement of a model's tensors: the one that they have, the one that its library holds them in, or the one that
/// its library saves them in. `one_by_one` is the saved one, with no stacks of experts.
enum class Form : std::uint8_t { as_is, in_memory, saved, one_by_one };

/// What an adapter tells of the model that it was trained on.
struct Training {
  /// For the files that came with it.
  const OpenModel& adapter;
  const Data& config;
  std::vector<TrainedTensor> tensors;
};

/// The steps of a conversion, in the order in which the host takes them. Each writes what it does to the account.
class SHARDWRIGHT_API ModelLibrary : public Extension {
 public:
  static constexpr std::string_view category = "library";

  ~ModelLibrary() override;

  /// Gives a checkpoint the files that it lacks, and a config if it has none. Returns whether the config is the base's.
  virtual bool fill_from_base(StateDict& state, const StateDict& base) const = 0;
  /// Gives the config the user's values, which are keyed by dotted path.
  virtual void set_keys(StateDict& state, const Data& overrides) const = 0;
  /// Moves all that is not the model from `checkpoint` to `training`, and takes trainers' wrappers out of the names.
  /// If the checkpoint lacks the state that the setting `state` names, that is an error only if `requires_state`.
  virtual void unwrap(const OpenModel& model, bool requires_state, Checkpoint& checkpoint,
                      TrainingState& training) const = 0;
  /// For a model that was saved as part of a larger module, such as one that adds a value head, and that no naming
  /// fits: removes the path that leads to it. Returns whether there was one.
  virtual bool strip_outer_model(const OpenModel& model, Checkpoint& checkpoint, TrainingState& training) const = 0;
  /// Removes padding and a copy of a tied table from what was opened, and makes the config describe it.
  virtual void conform(const OpenModel& model, StateDict& state) const = 0;
  /// Gives a base the vocabulary and the task's head that its adapter was trained with. Tensors that the adapter will
  /// replace need only their shapes.
  virtual void fit_to_adapter(const OpenModel& base, const Training& training, StateDict& state) const = 0;
  /// A tied tensor has all its names in memory, and one in files. Adds or removes the copies, as `form` has them.
  virtual void settle_copies(const OpenModel& model, Form form, StateDict& state) const = 0;
  /// Makes the config and the files describe `output`, whose tensors are what the job made of the model's.
  virtual void describe(const OpenModel& model, HeadCopy copy, StateDict& output) const = 0;
  /// The same once `output` is stored as `release` is. With `takes_predictions`, its prediction layers are from there.
  virtual void describe_like(const OpenModel& release, bool takes_predictions, StateDict& output) const = 0;

  /// Of the model's tensors, from their headers and the config.
  virtual Arrangement arrangement(const Registry& registry, const StateDict& state, Form form) const = 0;
  /// A rotary frequency under a config's table of scaling, for a naming whose files store the frequencies.
  virtual double scaled_frequency(double frequency, const Data& scaling) const = 0;
  /// The format that it loads, which `merge` writes by default.
  virtual std::string format() const = 0;
  /// What it needs besides these files and the weights, in words.
  virtual std::vector<std::string> missing_from(const std::vector<SideFile>& files) const = 0;
};

struct Findings {
  std::vector<std::string> problems;
  /// Differences that were asked for, or that lose nothing.
  std::vector<Account::Entry> accepted;
};

/// Two tensors of one name that are not equal.
struct Mismatch {
  const StateDict::Tensor& ours;
  const StateDict::Tensor& theirs;
};

/// Judges by rules of its own, so that a mistake in the steps above is not repeated and approved.
class SHARDWRIGHT_API Auditor : public Extension {
 public:
  static constexpr std::string_view category = "auditor";

  ~Auditor() override;

  /// Throws for weights that their trainer had put away when it saved them.
  virtual void require_values(const OpenModel& model) const = 0;
  /// Throws if a base's config would make a loader pass over trained tensors, or make up missing ones.
  virtual void require_base_fit(const OpenModel& model) const = 0;
  /// The same; and where the files cannot show that none is missing, unless the config does or the user vouches for it.
  virtual void require_complete(const OpenModel& model) const = 0;
  /// For tensors that are written with no plan of their family's: throws if the files of ranks, or those that go with a
  /// base, do not make the model that the config describes.
  virtual void require_whole_model(const OpenModel& model) const = 0;

  /// The row from which a tensor that its format pads has only padding; else its length.
  virtual std::int64_t end_of_tokens(const OpenModel& model, const StateDict::Tensor& tensor) const = 0;
  /// `ours` should have all of `theirs`' files, and a config that says the same. With `is_folded`, it should have those
  /// of the job's adapter too.
  virtual void compare(const OpenModel& ours, const OpenModel& theirs, bool is_folded, Findings& findings) const = 0;
  /// One for each mismatch, such as "transposed"; empty where none fits. Details follow in brackets.
  virtual std::vector<std::string> likely_causes(const std::vector<Mismatch>& mismatches, Work& work) const = 0;
};

}  // namespace shardwright
