// How an adapter is saved. What it computes is an Adapter's to say (adapter.hpp). The shipped one follows PEFT.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <shardwright/extension.hpp>
#include <shardwright/open_model.hpp>
#include <shardwright/training_state.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace shardwright {

struct AdapterConfig {
  /// What the Adapter is given, and the key in it that names that Adapter.
  Data config;
  std::string kind_key;
  /// The name of the model that it was trained on, and that model's revision. Either may be null.
  Data base;
  Data revision;
};

/// What a job does with an adapter that lies among a trainer's tensors.
enum class AdapterUse : std::uint8_t {
  /// Folds it into the frozen base that lies with it, if that is there.
  fold,
  /// Joins it to another model.
  lend,
  /// Takes it without any base.
  alone,
  /// Keeps all under the trainer's names: to go on training, or because the user says so.
  resume,
  as_stored
};

struct AdapterChoices {
  AdapterUse use = AdapterUse::fold;
  /// The user's, and else null: the path of its config, its alpha, and which of several it is.
  Data config{};
  Data alpha{};
  Data name{};
  /// Says of some of the checkpoint's tensors, under a model's names, whether the model at `base` has their values. It
  /// passes over those that cannot be compared.
  std::function<std::map<std::string, bool>(const Location& base, std::vector<StoredTensor> tensors)> compare{};

  bool are_given() const {
    return use == AdapterUse::alone || !config.is_null() || !alpha.is_null() || !name.is_null();
  }
};

/// What AdapterFormat::part() made of a checkpoint.
struct Parted {
  enum class Content : std::uint8_t {
    /// It was a model or an adapter as their libraries save them.
    unchanged,
    /// It still has an adapter as that lay in memory.
    live,
    /// It is now an adapter as that is saved.
    adapter,
    /// It is now the frozen base under plain names, and `adapter` has the other tensors of its files.
    both
  };

  Content content = Content::unchanged;
  Checkpoint adapter{};
  /// The base's tensors whose place one of the adapter's takes.
  std::set<std::string> replaced{};
  /// The files that gave the adapter's config.
  std::vector<Location> sources{};
};

class SHARDWRIGHT_API AdapterFormat : public Extension {
 public:
  static constexpr std::string_view category = "adapter format";

  ~AdapterFormat() override;

  /// The name of the side file with its config.
  virtual std::string config_file() const = 0;
  /// Whether the tensors are an adapter's, and not a whole model's.
  virtual bool recognise(const Checkpoint& checkpoint) const = 0;
  /// Throws if it is no adapter.
  virtual AdapterConfig read(const OpenModel& adapter) const = 0;
  /// Tells an adapter's tensors from its base's in a trainer's save, once ModelLibrary::unwrap() has seen it. If it
  /// throws, it has changed nothing.
  virtual Parted part(const OpenModel& model, const AdapterChoices& choices, Checkpoint& checkpoint,
                      TrainingState& training) const = 0;
  /// Throws for a model that still has an adapter as it lay in memory, such as one of a kind that part() does not know.
  virtual void require_loadable(const OpenModel& model) const = 0;
  /// Whether it changes the base's tensor `table`, and not a head that is tied to that.
  virtual bool unties(const OpenModel& adapter, const std::string& table) const = 0;
};

}  // namespace shardwright
