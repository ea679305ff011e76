// Storages with no folders, as an object store has none. The object box://a/b is the file a%b in the folder $BOX, so
// whatever goes past the storage to the system finds nothing. shelf:// has the same objects, and cannot write.
#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <set>
#include <shardwright/files.hpp>
#include <shardwright/plugin.hpp>
#include <shardwright/storage.hpp>

namespace {
using namespace shardwright;
namespace fs = std::filesystem;

fs::path store() { return std::getenv("BOX"); }

fs::path object_at(const fs::path& path) {
  if (!path.is_absolute() || path != path.lexically_normal() || (path != "/" && !path.has_filename()))
    throw std::logic_error("the host passed the path " + path.string());
  std::string key = path.relative_path();
  std::ranges::replace(key, '/', '%');
  return store() / key;
}

/// By their names below the folder.
std::vector<fs::path> objects_below(const fs::path& folder) {
  const std::string start = folder == "/" ? "" : object_at(folder).filename().string() + "%";
  std::vector<fs::path> names;
  for (const fs::path& file : list_folder(store())) {
    std::string key = file.filename();
    if (!key.starts_with(start)) continue;
    std::ranges::replace(key, '%', '/');
    names.emplace_back(key.substr(start.size()));
  }
  return names;
}

/// $BOX_LOG gets a line for each request, with its number of ranges. A read of a tensor touches $BOX_TOUCH.
class Object final : public ReadableFile {
 public:
  explicit Object(const fs::path& file) : file_(open_file(file)) {}

  std::int64_t size() const override { return file_->size(); }

  void read_ranges(std::span<const ByteRange> ranges) const override {
    if (const char* log = std::getenv("BOX_LOG"))
      std::ofstream(log, std::ios::app) << std::to_string(ranges.size()) + "\n";
    if (const char* touched = std::getenv("BOX_TOUCH"); touched != nullptr && ranges.front().offset_bytes > 8)
      fs::last_write_time(touched, fs::file_time_type::clock::now());
    file_->read_ranges(ranges);
  }

 private:
  std::unique_ptr<ReadableFile> file_;
};

class Upload final : public OutputDraft {
 public:
  Upload(fs::path target, const DraftOptions& options)
      : target_(std::move(target)), folder_("/uploads/" + std::to_string(options.job) + options.share) {}
  ~Upload() override {
    for (const fs::path& name : objects_below(folder_)) fs::remove(object_at(folder_ / name));
  }

  fs::path folder() const override { return folder_; }

  void start(const Sizes& files, std::int64_t /*total_bytes*/) override {
    for (const auto& [name, size] : files) {
      create(name, {});
      fs::resize_file(object_at(folder_ / name), size);
    }
  }

  std::unique_ptr<WritableFile> create(const std::string& name, const Location& /*source*/) override {
    std::ofstream(object_at(folder_ / name)).close();
    return open_drafted(object_at(folder_ / name));
  }

  void publish(bool replace) override {
    for (const fs::path& name : objects_below(target_)) {
      if (!replace) throw Error("the place is taken");
      fs::remove(object_at(target_ / name));
    }
    for (const fs::path& name : objects_below(folder_)) move(name);
  }

  void publish_files(const std::vector<std::string>& names, bool replace) override {
    const auto bytes_of = [](const Location& file) { return read_bytes(file, 0, file_size(file)); };
    for (const std::string& name : names) {
      const fs::path there = object_at(target_ / name);
      if (fs::exists(there) && (!replace || name == names.front()) &&
          bytes_of(there) != bytes_of(object_at(folder_ / name)))
        throw Error("another job wrote " + name);
      move(name);
    }
  }

 private:
  void move(const fs::path& name) const { fs::rename(object_at(folder_ / name), object_at(target_ / name)); }

  fs::path target_;
  fs::path folder_;
};

class Shelf : public Volume {
 public:
  FileStatus status(const fs::path& path) const override {
    if (fs::is_regular_file(object_at(path))) return {FileStatus::Kind::file, file_size(Location(object_at(path)))};
    return {objects_below(path).empty() ? FileStatus::Kind::absent : FileStatus::Kind::folder};
  }

  FileIdentity identity(const fs::path& file) const override {
    return {.version = identity_of(object_at(file)).version};
  }

  /// Backwards, since the host must not count on an order.
  std::vector<std::string> list(const fs::path& folder) const override {
    std::set<std::string> names;
    for (const fs::path& name : objects_below(folder)) names.insert(*name.begin());
    return {names.rbegin(), names.rend()};
  }

  std::unique_ptr<ReadableFile> open(const fs::path& file) const override {
    return std::make_unique<Object>(object_at(file));
  }
};

class Box final : public Shelf {
 public:
  std::unique_ptr<OutputDraft> draft(const fs::path& target, const DraftOptions& options) const override {
    return std::make_unique<Upload>(target, options);
  }

  std::unique_ptr<WritableFile> open_drafted(const fs::path& file) const override {
    return shardwright::open_drafted(object_at(file));
  }
};

template <class Kind>
class Store final : public Storage {
 public:
  std::shared_ptr<const Volume> connect(const fs::path& /*path*/) const override { return std::make_shared<Kind>(); }
};

}  // namespace

SHARDWRIGHT_PLUGIN("box", registry) {
  registry.add<Store<Box>>("box");
  registry.add<Store<Shelf>>("shelf");
}
