// How an adapter is saved. What it computes is an Adapter's to say (adapter.hpp). The shipped one follows PEFT.
#pragma once

#include <shardwright/extension.hpp>
#include <shardwright/open_model.hpp>
#include <string>
#include <string_view>

namespace shardwright {

struct AdapterConfig {
  /// What the Adapter is given, and the key in it that names that Adapter.
  Data config;
  std::string kind_key;
  /// The name of the model that it was trained on, and that model's revision. Either may be null.
  Data base;
  Data revision;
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
  /// Throws for a model that holds an adapter's tensors as they lay in memory while it was trained.
  virtual void require_loadable(const OpenModel& model) const = 0;
  /// Whether it changes the base's tensor `table`, and not a head that is tied to that.
  virtual bool unties(const OpenModel& adapter, const std::string& table) const = 0;
};

}  // namespace shardwright
