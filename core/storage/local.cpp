#include "storage/local.hpp"

#include <fmt/format.h>
#include <sys/stat.h>

#include <cerrno>

#include "storage/staging.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

class LocalReader final : public ReadableFile {
 public:
  explicit LocalReader(const fs::path& path) : file_(path, File::Mode::read) {}

  std::int64_t size() const override { return file_.size(); }

  void read_ranges(std::span<const ByteRange> ranges) const override {
    for (const ByteRange& range : ranges) file_.read(range.offset_bytes, range.out);
  }

 private:
  File file_;
};

class LocalWriter final : public WritableFile {
 public:
  LocalWriter(const fs::path& path, File::Mode mode) : file_(path, mode) {}

  void write(std::int64_t offset_bytes, std::span<const std::byte> bytes) override { file_.write(offset_bytes, bytes); }
  void flush() override { file_.flush(); }
  void start_sync() override { file_.start_sync(); }
  void sync() override { file_.sync(); }

 private:
  File file_;
};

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
    return std::make_unique<LocalReader>(file);
  }

  std::unique_ptr<OutputDraft> draft(const fs::path& target, const DraftOptions& options) const override {
    return std::make_unique<Staging>(target, options);
  }

  std::unique_ptr<WritableFile> open_drafted(const fs::path& file) const override {
    return writable_file(file, File::Mode::write);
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

std::unique_ptr<WritableFile> writable_file(const fs::path& path, File::Mode mode) {
  return std::make_unique<LocalWriter>(path, mode);
}

}  // namespace shardwright
