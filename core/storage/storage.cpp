// What a storage does unless it says otherwise.
#include <array>
#include <shardwright/error.hpp>
#include <shardwright/storage.hpp>

namespace shardwright {
namespace fs = std::filesystem;

ReadableFile::~ReadableFile() = default;

void ReadableFile::read(std::int64_t offset_bytes, std::span<std::byte> out) const {
  read_ranges(std::array{ByteRange{offset_bytes, out}});
}

std::string ReadableFile::read_text(std::int64_t offset_bytes, std::int64_t size_bytes) const {
  std::string text(static_cast<std::size_t>(size_bytes), '\0');
  read(offset_bytes, std::as_writable_bytes(std::span(text)));
  return text;
}

WritableFile::~WritableFile() = default;
void WritableFile::flush() {}
void WritableFile::start_sync() {}
void WritableFile::sync() {}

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
