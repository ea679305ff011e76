// A storage: `tar://out/model.tar` is the folder inside that archive, whose path starts at the current folder.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <map>
#include <numeric>
#include <set>
#include <shardwright/files.hpp>
#include <shardwright/plugin.hpp>
#include <shardwright/storage.hpp>

namespace {
using namespace shardwright;
namespace fs = std::filesystem;

constexpr std::int64_t block_bytes = 512;

std::int64_t padded(std::int64_t bytes) { return (bytes + block_bytes - 1) / block_bytes * block_bytes; }

std::string header_of(const std::string& name, std::uintmax_t size) {
  if (name.size() > 100 || size >= 1ULL << 33) throw Error("a plain tar archive cannot hold " + name);
  std::string header = name;
  header.resize(block_bytes);
  std::snprintf(&header[100], 8, "0000644");
  std::snprintf(&header[124], 12, "%011jo", size);
  header.replace(148, 9, "        0");
  const auto add = [](unsigned sum, unsigned char byte) { return sum + byte; };
  std::snprintf(&header[148], 8, "%06o", std::accumulate(header.begin(), header.end(), 0U, add) & 0777777U);
  return header;
}

/// A stretch of the archive.
class Member final : public ReadableFile {
 public:
  Member(const fs::path& archive, Range bytes) : archive_(open_file(archive)), bytes_(bytes) {}

  std::int64_t size() const override { return bytes_.size(); }

  void read_ranges(std::span<const ByteRange> ranges) const override {
    for (const auto& [offset, out] : ranges) {
      if (offset + std::ssize(out) > size()) throw Error("a file in the archive is cut off");
      archive_->read(bytes_.begin + offset, out);
    }
  }

 private:
  std::unique_ptr<ReadableFile> archive_;
  Range bytes_;
};

/// The files are written in a hidden folder. Publishing packs them, and only then gives the archive its name.
class Packing final : public OutputDraft {
 public:
  explicit Packing(const fs::path& archive) : archive_(fs::absolute(archive)) {
    fs::create_directories(archive_.parent_path());
    std::string name = archive_.parent_path() / ".packing-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) throw Error("cannot write beside " + archive.string());
    scratch_ = name;
  }
  ~Packing() override {
    std::error_code ignored;
    fs::remove_all(scratch_, ignored);
  }

  fs::path folder() const override { return scratch_ / "files"; }

  void start(const Sizes& files, std::int64_t /*total_bytes*/) override {
    for (const auto& [name, size] : files) {
      create(name, {});
      fs::resize_file(folder() / name, size);
    }
  }

  std::unique_ptr<WritableFile> create(const std::string& name, const Location& /*source*/) override {
    fs::create_directories((folder() / name).parent_path());
    std::ofstream(folder() / name).close();
    names_.insert(name);
    return open_drafted(folder() / name);
  }

  void publish(bool replace) override {
    std::ofstream out(scratch_ / "packed");
    for (const std::string& name : names_) {
      const std::int64_t size = file_size(Location(folder() / name));
      out << header_of(name, size);
      if (size > 0) out << std::ifstream(folder() / name).rdbuf();
      out << std::string(padded(size) - size, '\0');
    }
    if (!(out << std::string(2 * block_bytes, '\0')).flush()) throw Error("cannot write " + archive_.string());
    open_drafted(scratch_ / "packed")->sync();
    // A link cannot take the place of a file that has come meanwhile.
    replace ? fs::rename(scratch_ / "packed", archive_) : fs::create_hard_link(scratch_ / "packed", archive_);
  }

 private:
  fs::path archive_;
  fs::path scratch_;
  std::set<std::string> names_;
};

class Archive final : public Volume {
 public:
  /// `root` is the archive's path in the storage, so with a leading slash.
  explicit Archive(const fs::path& root) : root_(root), file_(root.relative_path()) {
    for (std::int64_t at = 0; fs::exists(file_);) {
      const std::string header = read_bytes(file_, at, block_bytes);
      if (header[0] == '\0') break;
      const std::int64_t size = std::strtoll(header.substr(124, 12).c_str(), nullptr, 8);
      if ((header[156] != '0' && header[156] != '5') || header[345] != '\0' || size < 0)
        throw Error(file_.string() + " holds more than files and folders with short names");
      at += block_bytes;
      const fs::path name = header.substr(0, 100).c_str();
      if (header[156] == '0') members_[(root_ / name).lexically_normal()] = {at, at + size};
      at += padded(size);
    }
  }

  FileStatus status(const fs::path& path) const override {
    if (members_.contains(path)) return {FileStatus::Kind::file, members_.at(path).size()};
    return {list(path).empty() ? FileStatus::Kind::absent : FileStatus::Kind::folder};
  }

  FileIdentity identity(const fs::path& /*file*/) const override { return identity_of(file_); }

  std::vector<std::string> list(const fs::path& folder) const override {
    std::set<std::string> names;
    for (const auto& member : members_) {
      const fs::path first = *member.first.lexically_relative(folder).begin();
      if (first != "." && first != "..") names.insert(first);
    }
    return {names.begin(), names.end()};
  }

  std::unique_ptr<ReadableFile> open(const fs::path& file) const override {
    if (!members_.contains(file)) throw Error("there is no tar:/" + file.string());
    return std::make_unique<Member>(file_, members_.at(file));
  }

  std::unique_ptr<OutputDraft> draft(const fs::path& target, const DraftOptions& /*options*/) const override {
    if (target != root_) throw Error("an output must be a whole archive", {.works = "tar:/" + root_.string()});
    return std::make_unique<Packing>(file_);
  }

  std::unique_ptr<WritableFile> open_drafted(const fs::path& file) const override {
    return shardwright::open_drafted(file);
  }

 private:
  fs::path root_;
  fs::path file_;
  std::map<fs::path, Range> members_;
};

class Tar final : public Storage {
 public:
  std::shared_ptr<const Volume> connect(const fs::path& path) const override {
    fs::path root;
    for (const fs::path& step : path) {
      root /= step;
      if (step.extension() == ".tar") return std::make_shared<Archive>(root);
    }
    throw Error("tar:/" + path.string() + " names no .tar file");
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("tar", registry) { registry.add<Tar>("tar"); }
