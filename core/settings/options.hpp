// Every setting of a job, with its flag. The job file's checks and the command line both come from this table.
#pragma once

#include <shardwright/command.hpp>
#include <string_view>
#include <vector>

namespace shardwright {

class Options {
 public:
  /// The host's own. Tables of other names pass unchecked, since a plugin may yet claim them.
  Options();
  /// Also those of every loaded command. Where two define one key, the command `first` has its way, then a user's.
  explicit Options(const Registry& registry, const std::string& first = {});

  bool is_complete() const { return is_complete_; }
  const std::vector<Option>& all() const { return all_; }
  /// Null if there is none.
  const Option* find(std::string_view key) const;
  const Option& at(std::string_view key) const;

 private:
  std::vector<Option> all_;
  bool is_complete_ = false;
};

/// A command's usage, with all that it takes among its `options`. Throws, naming the plugin, if that makes no sense.
Usage checked_usage(const Registry& registry, const std::string& command);

}  // namespace shardwright
