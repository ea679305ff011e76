#include "volume.hpp"

#include "listings.hpp"
#include "watcher.hpp"

namespace shardwright::s3 {
namespace fs = std::filesystem;
namespace {

constexpr std::string_view bucket_letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_";

Place checked_root(const fs::path& root) {
  Place place = Place::of(root);
  if (!place.bucket.empty() && place.bucket.find_first_not_of(bucket_letters) == std::string::npos) return place;
  // It is not shown, since some tools take keys there.
  throw Error("an s3:// address must start with a bucket",
              {.cause = "a bucket's name has only letters, digits, dots, hyphens and underscores",
               .works = "s3://BUCKET/PREFIX, with the server in AWS_ENDPOINT_URL and the keys in AWS_ACCESS_KEY_ID and "
                        "AWS_SECRET_ACCESS_KEY"});
}

/// Above the bucket there is nothing else, so that a look at the folders around it asks no stranger's bucket.
std::optional<Entry> entry_at(Listings& listings, const fs::path& path) {
  const Place place = Place::of(path);
  if (place.bucket.empty()) return Entry{.is_folder = true};
  return place.bucket == listings.bucket() ? listings.find(place.key) : std::nullopt;
}

[[noreturn]] void refuse_path(const char* what, const fs::path& path, std::errc why) {
  throw fs::filesystem_error(what, Place::of(path).string(), std::make_error_code(why));
}

bool is_unpublished(const std::string& name, const Entry& entry) {
  return entry.is_folder && name.starts_with('.') && name.ends_with(".partial");
}

}  // namespace

BucketVolume::BucketVolume(const fs::path& root)
    : client_(std::make_shared<Client>()),
      listings_(std::make_unique<Listings>(client_, checked_root(root))),
      watcher_(std::make_unique<Watcher>(client_, *listings_)),
      reader_(client_->http()) {}

BucketVolume::~BucketVolume() = default;

FileStatus BucketVolume::status(const fs::path& path) const {
  const std::optional<Entry> entry = entry_at(*listings_, path);
  if (!entry) return {};
  return {entry->is_folder ? FileStatus::Kind::folder : FileStatus::Kind::file, entry->object.size_bytes};
}

FileIdentity BucketVolume::identity(const fs::path& file) const {
  const Place place = Place::of(file);
  return place.bucket == listings_->bucket() ? watcher_->identity(place.key) : FileIdentity();
}

std::vector<std::string> BucketVolume::list(const fs::path& folder) const {
  if (!folder.has_relative_path()) return {listings_->bucket()};
  const std::optional<Entry> found = entry_at(*listings_, folder);
  if (!found || !found->is_folder)
    refuse_path("cannot list", folder, found ? std::errc::not_a_directory : std::errc::no_such_file_or_directory);
  std::vector<std::string> names;
  for (const auto& [name, entry] : listings_->entries(Place::of(folder).key, *found)) {
    if (!is_unpublished(name, entry)) names.push_back(name);
  }
  return names;
}

std::unique_ptr<ReadableFile> BucketVolume::open(const fs::path& file) const {
  const std::optional<Entry> entry = entry_at(*listings_, file);
  if (entry && !entry->is_folder)
    return reader_.open(client_->pinned(listings_->bucket(), entry->object, outputs_.is_shared(entry->object.key)));
  throw Error("cannot open " + Place::of(file).string(),
              {.cause = entry ? "it is a folder" : "there is no such file in the bucket"});
}

std::unique_ptr<ReadQueue> BucketVolume::read_queue(std::int64_t /*total_bytes*/) const { return reader_.queue(); }

std::size_t BucketVolume::parallel_reads() const { return http::parallel_reads; }

void BucketVolume::forget_listings() const { listings_->forget(); }

}  // namespace shardwright::s3

extern "C" SHARDWRIGHT_API shardwright::Volume* shardwright_connect_s3(const char* root) {
  return new shardwright::s3::BucketVolume(root);
}
