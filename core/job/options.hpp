// Every setting of a job, with its flag. The job file's checks and the command line both come from this table.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace shardwright {

enum class OptionType : std::uint8_t {
  text,
  texts,
  /// A table of values by dotted key, or texts such as `KEY=VALUE`.
  assignments,
  /// An integer of 1 or more, or text such as `8k`.
  count,
  /// A list of integers.
  numbers,
  /// A flag that starts with `--no-` sets it false.
  flag,
  /// A flag that also has a `--no-` form, since leaving it out leaves the choice open.
  toggle,
  /// Relative to the job file.
  path,
  paths,
  /// A path, or a name: of a cached model, a GPU or a stack. It is stored with the folder that it is relative to.
  model,
  /// Checked by the code that reads it.
  other,
};

struct Option {
  /// `table.key` or `key`.
  std::string_view key;
  /// Empty for a setting that only a job file can hold; in capitals for the positional argument.
  std::string_view flag;
  OptionType type;
  std::string_view value_name{};
  std::string_view help{};
};

const std::vector<Option>& options();
const Option& option(std::string_view key);

}  // namespace shardwright
