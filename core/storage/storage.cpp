// What a storage does unless it says otherwise.
#include <shardwright/error.hpp>
#include <shardwright/storage.hpp>

namespace shardwright {
namespace fs = std::filesystem;

SharedTarget::~SharedTarget() = default;

OutputDraft::~OutputDraft() = default;
void OutputDraft::finish(const DraftSummary& /*summary*/) {}

void OutputDraft::publish_files(const std::vector<std::string>& /*names*/, bool /*replace*/) {
  throw Error("this storage cannot add ranks to an output", {.works = "all ranks in one job, or a local folder"});
}

SharedTarget* OutputDraft::shared_target() { return nullptr; }
fs::path OutputDraft::journal() const { return {}; }
std::string OutputDraft::keep() { return {}; }
bool OutputDraft::owns_target() const { return false; }

ReadQueue::~ReadQueue() = default;
bool ReadQueue::serves(const ReadableFile& /*file*/) const { return true; }

DraftWriter::~DraftWriter() = default;
void DraftWriter::suspend() { finish(); }

std::optional<bool> DraftWriter::holds(std::size_t /*file*/, std::int64_t /*offset_bytes*/,
                                       std::int64_t /*size_bytes*/) const {
  return std::nullopt;
}

Volume::~Volume() = default;
std::unique_ptr<ReadQueue> Volume::read_queue(std::int64_t /*total_bytes*/) const { return nullptr; }
std::size_t Volume::parallel_reads() const { return 1; }
bool Volume::was_written_as(const fs::path& /*file*/, const std::string& /*name*/) const { return false; }
std::unique_ptr<DraftWriter> Volume::draft_writer(const Drafted& /*drafted*/) const { return nullptr; }

std::unique_ptr<OutputDraft> Volume::draft(const fs::path& /*target*/, const DraftOptions& /*options*/) const {
  throw Error("this storage can be read but not written", {.works = "an output elsewhere, such as in a local folder"});
}

std::unique_ptr<WritableFile> Volume::open_drafted(const fs::path& /*file*/) const {
  throw Error("this storage makes drafts, but cannot open their files");
}

Storage::~Storage() = default;
bool Storage::is_read_only() const { return false; }

}  // namespace shardwright
