// A repository's commit as a volume. Around it there is nothing but the folders that lead to it.
#include <shardwright/storage.hpp>
#include <shardwright/text.hpp>

#include "../http/reader.hpp"
#include "repository.hpp"

namespace shardwright::hub {
namespace {
namespace fs = std::filesystem;

/// `inner` from `outer` on, or nothing if it lies elsewhere.
std::optional<std::string> below(const fs::path& outer, const fs::path& inner) {
  const fs::path relative = inner.lexically_relative(outer);
  if (relative.empty() || *relative.begin() == "..") return std::nullopt;
  return relative == "." ? "" : relative.string();
}

class RepositoryVolume final : public Volume {
 public:
  explicit RepositoryVolume(Address address)
      : repository_(std::make_shared<const Repository>(std::move(address), Account::from_environment())),
        reader_(repository_->client()) {}

  FileStatus status(const fs::path& path) const override {
    if (below(path, root())) return {FileStatus::Kind::folder};
    const auto* found = find(path);
    if (found == nullptr) return {};
    return {found->second.is_folder ? FileStatus::Kind::folder : FileStatus::Kind::file, found->second.size_bytes};
  }

  FileIdentity identity(const fs::path& file) const override {
    const auto* found = find(file);
    if (found == nullptr) return {};
    // Not the listed hash, which a gated repository shows to some users only.
    return {.version = repository_->commit(), .contents = repository_->commit() + "/" + found->first};
  }

  std::vector<std::string> list(const fs::path& folder) const override {
    if (const auto rest = below(folder, root()); rest && !rest->empty()) return {rest->substr(0, rest->find('/'))};
    const auto* found = find(folder);
    if (found == nullptr || !found->second.is_folder) throw missing(folder, "folder");
    const std::string prefix = found->first.empty() ? "" : found->first + "/";
    const Repository::Entries& entries = repository_->entries();
    std::vector<std::string> names;
    for (auto entry = entries.upper_bound(prefix); entry != entries.end() && entry->first.starts_with(prefix);
         ++entry) {
      if (entry->first.find('/', prefix.size()) == std::string::npos)
        names.push_back(entry->first.substr(prefix.size()));
    }
    return names;
  }

  std::unique_ptr<ReadableFile> open(const fs::path& file) const override {
    const auto* found = find(file);
    if (found == nullptr || found->second.is_folder) throw missing(file, "file");
    const std::shared_ptr<const Repository> from = repository_;
    const std::string name = found->first;
    // The server that holds the bytes has ETags of its own, so its first one is pinned.
    return reader_.open({.name = from->address().typed(name),
                         .size_bytes = found->second.size_bytes,
                         .request = [from, name] { return from->download(name); },
                         .should_repeat =
                             [from, name](const http::Reply& reply) {
                               return from->has_expired(name, reply) ? http::Repeat::changed : http::Repeat::no;
                             },
                         .refusal = [from, name](const http::Reply& reply) { return from->refusal(name, reply); }});
  }

  std::unique_ptr<ReadQueue> read_queue(std::int64_t /*total_bytes*/) const override { return reader_.queue(); }
  std::size_t parallel_reads() const override { return http::parallel_reads; }

 private:
  const fs::path& root() const { return repository_->address().root; }

  const Repository::Entries::value_type* find(const fs::path& path) const {
    const std::optional<std::string> name = below(root(), path);
    const auto found = name ? repository_->entries().find(*name) : repository_->entries().end();
    return found == repository_->entries().end() ? nullptr : &*found;
  }

  Error missing(const fs::path& path, const std::string& kind) const {
    return Error("cannot open hf:/" + path.string(),
                 {.cause = "there is no such " + kind + " in the commit " + repository_->commit()});
  }

  std::shared_ptr<const Repository> repository_;
  http::Reader reader_;
};

}  // namespace

extern "C" SHARDWRIGHT_API Volume* shardwright_connect_hub(const char* path) {
  return new RepositoryVolume(Address::of(path));
}

}  // namespace shardwright::hub
