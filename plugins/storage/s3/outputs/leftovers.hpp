// Clearing up after drafts. An upload is ours only if a record has its id or its key: a stranger's is never touched.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "record.hpp"

namespace shardwright::s3 {

/// Some servers list uploads only for a whole key. Asking for each is worth it where an id may have been lost.
enum class Search : std::uint8_t { by_prefix, also_by_key };

/// Aborts the uploads that `record` accounts for, but for those `kept`, which are keys by id. Other shares have files
/// of the same names, so an upload that may be one of theirs is left to the last of them. Returns whether there was
/// none such.
bool abort_uploads(const Bucket& bucket, const Record& record, Search search,
                   const std::map<std::string, std::string>& kept = {});

/// Removes the objects whose keys start with `prefix`, but with none of `kept`.
void remove_below(const Bucket& bucket, const std::string& prefix, const std::vector<std::string>& kept = {});

/// For a whole output: clears what shares have left at its place.
void clear_shares(const Bucket& bucket, const Record& whole);

}  // namespace shardwright::s3
