// A set of loaded plugins. Two hosts in one process do not meet.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <shardwright/plan.hpp>
#include <shardwright/registry.hpp>
#include <string>
#include <vector>

namespace shardwright {

struct HostOptions {
  /// Plugin libraries, family files, or folders of them, to load after the shipped ones and those that the variable
  /// SHARDWRIGHT_PLUGIN_PATH lists.
  std::vector<std::filesystem::path> paths{};
  /// The shipped libraries to load, by name. All of them if not given.
  std::optional<std::vector<std::string>> load{};
  /// Where the shipped plugins are. Beside the core library if empty.
  std::filesystem::path shipped{};
};

class SHARDWRIGHT_API Host {
 public:
  /// Throws, naming the file, for a plugin that is stale, damaged or foreign.
  explicit Host(const HostOptions& options = {});
  ~Host();
  Host(const Host&) = delete;
  Host& operator=(const Host&) = delete;

  /// An embedder may register more here, with no shared library, before the host is used.
  Registry& registry();
  const Registry& registry() const;

  /// A module of a registered kind, with f32 parameters and no weights, for a tree built in code.
  std::shared_ptr<Module> make_module(const std::string& kind, const Data& attributes) const;
  /// Cuts such a tree by a job file's settings: `mesh`, `patterns`, `rule`, `strategy`, `pipeline` and `mutator`.
  Plan plan(const std::shared_ptr<Module>& root, const Data& settings) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

SHARDWRIGHT_API std::string_view version();

/// Where the shipped data files are, such as those of GPUs.
SHARDWRIGHT_API std::filesystem::path shipped_data_folder();

}  // namespace shardwright
