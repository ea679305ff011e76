// What a command is given to work with.
#pragma once

#include <memory>
#include <shardwright/registry.hpp>
#include <shardwright/work.hpp>
#include <string>
#include <vector>

namespace shardwright {

struct Context;
class OpenModel;

/// A cheap handle. It, and all that it gives, is good until the command returns.
class SHARDWRIGHT_API Session {
 public:
  explicit Session(std::shared_ptr<const Context> context) : context_(std::move(context)) {}

  const Registry& registry() const;
  /// Checked, in the shape of a job file.
  const Data& settings() const;
  /// For threads, notes, progress and word to stop.
  Work& work() const;

  /// The job's `model`, in any format. Only its headers are read.
  std::shared_ptr<const OpenModel> open_model() const;

  /// The same session with other settings, such as another mesh.
  Session with(Data settings) const;
  /// The data of another command's result for these settings. Its notes are not passed on.
  Data ask(const std::string& command) const;
  /// Throws if any of these keys is set, since `mode` would pass over it.
  void refuse_settings(const std::vector<std::string>& keys, std::string_view mode) const;

  /// Throws if a file may not be written at any of `paths`, which are settings, or if two are one. Null passes.
  /// Writing asks this again, so a command calls it only to fail before its work and not after.
  void guard_files(const Data::List& paths) const;
  /// The file appears whole or not at all, and replaces one only under `output.force`.
  void write_file(const Data& path, std::string_view text) const;

  /// For the host's own commands.
  const Context& context() const { return *context_; }

 private:
  std::shared_ptr<const Context> context_;
};

}  // namespace shardwright
