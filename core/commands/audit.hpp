// What `check` and `verify` compare besides values: the files, and the config. They judge by rules of their own, so
// that a converter's mistake is not repeated and approved.
#pragma once

#include "job/input.hpp"

namespace shardwright {

struct Findings {
  std::vector<std::string> problems;
  /// Differences that were asked for, or that lose nothing.
  std::vector<Account::Entry> accepted;
};

/// `ours` should have all of `theirs`' files, and a config that says the same. With `is_folded`, it should have those
/// of the job's adapter too.
void audit_files_and_config(const Context& context, const Input& ours, const Input& theirs, bool is_folded,
                            Findings& findings);

}  // namespace shardwright
