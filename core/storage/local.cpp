#include "storage/local.hpp"

#include <fmt/format.h>
#include <sys/stat.h>

#include <cerrno>

#include "storage/direct_reads.hpp"
#include "storage/direct_writer.hpp"
#include "storage/marks.hpp"
#include "storage/page_cache.hpp"
#include "storage/staging.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

class LocalVolume final : public Volume {
 public:
  FileStatus status(const fs::path& path) const override {
    struct stat found {};
    if (::stat(path.c_str(), &found) != 0) {
      if (errno == ENOENT || errno == ENOTDIR) return {};
      throw fs::filesystem_error("status", path, {errno, std::generic_category()});
    }
    if (S_ISREG(found.st_mode)) return {FileStatus::Kind::file, found.st_size};
    return {S_ISDIR(found.st_mode) ? FileStatus::Kind::folder : FileStatus::Kind::other};
  }

  FileIdentity identity(const fs::path& file) const override {
    const Stamp stamp = stamp_of(file);
    if (stamp == Stamp{}) return {};
    return {std::to_string(stamp.inode),
            fmt::format("{} {} {}", stamp.size_bytes, stamp.modified_ns, stamp.changed_ns)};
  }

  std::vector<std::string> list(const fs::path& folder) const override { return names_in_folder(folder); }

  std::unique_ptr<ReadableFile> open(const fs::path& file) const override {
    return std::make_unique<File>(file, File::Mode::read);
  }

  std::unique_ptr<ReadQueue> read_queue(std::int64_t total_bytes) const override {
    // A job that does not sync has a higher bar, which its caller applies.
    return should_bypass_cache(total_bytes, true) ? make_direct_reads() : nullptr;
  }

  bool was_written_as(const fs::path& file, const std::string& name) const override { return has_mark(file, name); }

  std::unique_ptr<OutputDraft> draft(const fs::path& target, const DraftOptions& options) const override {
    return std::make_unique<Staging>(target, options);
  }

  std::unique_ptr<WritableFile> open_drafted(const fs::path& file) const override {
    return std::make_unique<File>(file, File::Mode::write);
  }

  std::unique_ptr<DraftWriter> draft_writer(const Drafted& drafted) const override {
    return should_bypass_cache(drafted.total_bytes, drafted.sync) ? make_direct_writer(drafted) : nullptr;
  }
};

class LocalStorage final : public Storage {
 public:
  std::shared_ptr<const Volume> connect(const fs::path& /*path*/) const override {
    return {std::shared_ptr<const Volume>(), &local_volume()};
  }
};

}  // namespace

const Volume& local_volume() {
  static const LocalVolume volume;
  return volume;
}

void register_local_storage(Registry& registry) { registry.add<LocalStorage>("local"); }

}  // namespace shardwright
