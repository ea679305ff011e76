// A naming's [[tensor]] entries, each under the prefixes of its scopes (docs/namings.md#scopes).
#pragma once

#include "checkpoint/namings/name_pattern.hpp"

namespace shardwright {

/// One entry in one scope.
struct Mapping {
  Data entry;
  /// Null for an entry that spells its names in full.
  Data scope;
  std::vector<NamePattern> stored;
  /// For each part, the ways to name it.
  std::vector<std::vector<NamePattern>> holds;
  /// By hole, the logical number that is stored as 0.
  std::map<std::string, std::int64_t> firsts;

  Captures logical_captures(Captures stored_captures) const;
  /// Nothing if a number lies before the scope's first.
  std::optional<Captures> stored_captures(Captures logical) const;
};

/// `in_force` are the scopes whose conditions hold, with their `first` computed.
std::vector<Mapping> mappings_of(const Data& entries, const Data::List& in_force);

}  // namespace shardwright
