// Clearing up after drafts. An upload is ours only if a record has its id or its name: a stranger's is never touched.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "record.hpp"

namespace shardwright::s3 {

/// Aborts the uploads that `record` accounts for, but for those with the ids `kept`. Other shares have files of the
/// same names, so an upload that may be one of theirs is left to the last of them. Returns whether there was none such.
bool abort_uploads(const Bucket& bucket, const Record& record, const std::set<std::string>& kept = {});

/// Removes the objects whose keys start with `prefix`, but with none of `kept`.
void remove_below(const Bucket& bucket, const std::string& prefix, const std::vector<std::string>& kept = {});

/// For a whole output: clears what shares have left at its place.
void clear_shares(const Bucket& bucket, const Record& whole);

}  // namespace shardwright::s3
