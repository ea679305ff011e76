// What a storage does unless it says otherwise.
#include <shardwright/error.hpp>
#include <shardwright/storage.hpp>

namespace shardwright {
namespace fs = std::filesystem;

OutputDraft::~OutputDraft() = default;

void OutputDraft::publish_files(const std::vector<std::string>& /*names*/, bool /*replace*/) {
  throw Error("this storage cannot add ranks to an output", {.works = "all ranks in one job, or a local folder"});
}

fs::path OutputDraft::journal() const { return {}; }
std::string OutputDraft::keep() { return {}; }
bool OutputDraft::owns_target() const { return false; }

Volume::~Volume() = default;

std::unique_ptr<OutputDraft> Volume::draft(const fs::path& /*target*/, const DraftOptions& /*options*/) const {
  throw Error("this storage can be read but not written", {.works = "an output elsewhere, such as in a local folder"});
}

std::unique_ptr<WritableFile> Volume::open_drafted(const fs::path& /*file*/) const {
  throw Error("this storage makes drafts, but cannot open their files");
}

Storage::~Storage() = default;

}  // namespace shardwright
