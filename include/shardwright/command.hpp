// A command. It appears in `--help`, completion, a job's steps, C and Python as the host's own do.
//
//   SHARDWRIGHT_PLUGIN("traffic", registry) { registry.add<Traffic>("traffic"); }
#pragma once

#include <cstdint>
#include <shardwright/extension.hpp>
#include <shardwright/job.hpp>
#include <shardwright/session.hpp>
#include <string>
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
  real,
  /// A flag that starts with `--no-` sets it false.
  flag,
  /// A flag that also has a `--no-` form, since leaving it out leaves the choice open.
  toggle,
  /// A file or folder to read, relative to the job file. No output may replace it.
  path,
  paths,
  /// A path to write to.
  output,
  /// A path or a name. It becomes a table: `name`, and `base`, the folder that a path is relative to.
  model,
  /// Checked by the code that reads it. A flag gives text.
  other,
};

/// One setting, as a job file's key and as a flag. The flag is also Python's keyword.
struct Option {
  /// `table.key`, in a table that is not one of the host's.
  std::string key;
  /// Empty for a setting that only a job file can hold; in capitals for the positional argument.
  std::string flag;
  OptionType type;
  std::string value_name{};
  std::string help{};
};

struct Usage {
  std::string summary;
  /// Each without the leading `shardwright`.
  std::vector<std::string> examples{};
  /// The keys of the host's settings that it has flags for.
  std::vector<std::string> takes{};
  /// Its own settings. The host checks their types before it runs.
  std::vector<Option> options{};
};

/// For Usage::takes: the keys that say which model is read, and how it is cut.
SHARDWRIGHT_API std::vector<std::string> model_and_layout_keys();

class SHARDWRIGHT_API Command : public Extension {
 public:
  static constexpr std::string_view category = "command";
  ~Command() override;

  virtual Usage usage() const = 0;
  /// It must not print. The result's data is a table.
  virtual Result run(const Session& session) const = 0;
};

/// Draws the result of the command whose name it is registered under, for `--report`.
class SHARDWRIGHT_API Report : public Extension {
 public:
  static constexpr std::string_view category = "report";
  ~Report() override;

  /// One HTML page that needs no other file.
  virtual std::string page(const std::string& title, const Data& result) const = 0;
};

}  // namespace shardwright
