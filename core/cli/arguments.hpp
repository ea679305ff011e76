// From the command line to a job. The flags come from the library's own table of options.
#pragma once

#include <shardwright/job.hpp>
#include <string>
#include <vector>

namespace shardwright::cli {

struct Invocation {
  /// Empty if there is only `message` to print: help, or the version.
  std::string command{};
  Job job{};
  std::string message{};
};

/// Takes `forward`'s prompt out of the words, and returns it as a setting; null if there is none. It is any text, and
/// the parser would read something into one that is empty or looks like a flag.
Data take_prompt(std::vector<const char*>& words);

/// Read first, since plugins bring commands and flags of their own.
HostOptions plugins_asked_for(int argc, const char* const* argv);

/// Throws Error for arguments that make no sense.
Invocation parse_arguments(int argc, const char* const* argv, const Host& host);

}  // namespace shardwright::cli
