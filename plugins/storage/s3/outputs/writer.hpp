// One process's way into a draft.
#pragma once

#include <memory>
#include <shardwright/storage.hpp>

#include "record.hpp"
#include "uploader.hpp"

namespace shardwright::s3 {

/// The draft's fragments and its journal lie in this folder of `root`.
std::string folder_of(const std::string& root, const Record& record);
/// The hidden key for a file that cannot be uploaded to its own.
std::string staged_key_of(const std::string& root, const Record& record, const std::string& name);

/// With the record's files of weights, and what earlier runs have sent of them.
std::shared_ptr<Uploader> uploader_for(const Bucket& bucket, const std::string& root, const Record& record);

/// The first process has the draft's `uploader`. With none, the draft is another process's, and is joined.
std::unique_ptr<DraftWriter> writer_for(const Bucket& bucket, const Drafted& drafted, const std::string& root,
                                        const Record& record, std::shared_ptr<Uploader> uploader);

}  // namespace shardwright::s3
