#include "listings.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <shardwright/data.hpp>
#include <shardwright/work.hpp>

namespace shardwright::s3 {
namespace {

/// Around the root, so many names of a folder are asked for singly. Then one short page may answer for the rest.
constexpr std::size_t single_probes = 2;
constexpr int keys_around_root = 100;
/// Once a job has entered so many of a folder's subfolders, it will likely enter the others.
constexpr std::size_t subfolders_before_guessing = 4;

bool lies_at_or_below(const std::string& path, const std::string& folder) {
  return folder.empty() || path == folder || path.starts_with(folder + '/');
}

/// Keys may have parts that no path can.
bool can_be_in_path(const std::string& name) {
  return !name.empty() && name != "." && name != ".." && name.find('\0') == std::string::npos;
}

Entry folder_entry(std::string prefix) { return {.is_folder = true, .object = {.key = std::move(prefix)}}; }

}  // namespace

/// Its mutex is held during its requests, so that each is made once.
struct Listings::Folder {
  explicit Folder(const ListQuery& query) : bucket(query.bucket), prefix(query.prefix), pages(query) {}

  bool is_whole() const { return pages.are_done() && !is_denied; }

  void fetch_page(const Client& client) {
    Listing page = pages.next(client);
    is_begun = true;
    is_denied = page.denied;
    for (Object& object : page.objects) add(std::move(object));
    for (std::string& below : page.prefixes) add({.key = std::move(below)});
    // A script that joins `run/` and `/a.bin` leaves all of a folder one slash deeper.
    if (is_whole() && entries.empty() && beyond_paths == std::set{prefix + '/'}) {
      prefix += '/';
      pages = Pages({.bucket = bucket, .prefix = prefix, .delimited = true});
      beyond_paths.clear();
    }
  }

  /// Such keys may be a later step or a part of the model, so they are not passed over. Empty ones only mark folders.
  void require_nothing_beyond_paths(const Client& client) {
    for (const std::string& start : beyond_paths) {
      for (Pages below({.bucket = bucket, .prefix = start}); !below.are_done();) {
        const std::vector<Object> objects = below.next(client).objects;
        const auto found = std::ranges::find_if(objects, [](const Object& one) { return one.size_bytes > 0; });
        if (found == objects.end()) continue;
        throw Error("cannot list " + Place{bucket, prefix}.string(),
                    {.cause = fmt::format("the key {} has a part that is empty, `.` or `..`, which no folder can have",
                                          Data(found->key).json()),
                     .works = fmt::format("move what lies below {} to a prefix of its own", Data(start).json())});
      }
    }
    beyond_paths.clear();
  }

  void add(Object object) {
    has_keys = true;
    const std::size_t slash = object.key.find('/', prefix.size());
    const bool is_folder = slash != std::string::npos;
    const std::string name = object.key.substr(prefix.size(), is_folder ? slash - prefix.size() : slash);
    if (!can_be_in_path(name) && (is_folder || (!name.empty() && object.size_bytes > 0)))
      beyond_paths.insert(prefix + name + (is_folder ? "/" : ""));
    // The second is Hadoop's mark for a folder.
    if (!can_be_in_path(name) || (object.size_bytes == 0 && name.ends_with("_$folder$"))) return;
    const Entry entry = is_folder ? folder_entry(prefix + name + '/') : Entry{.object = std::move(object)};
    const auto [known, is_new] = entries.try_emplace(name, entry);
    // An empty object with a folder's name only marks it.
    if (!is_new && known->second.object.size_bytes == 0 && (is_folder || entry.object.size_bytes > 0))
      known->second = entry;
  }

  std::mutex mutex;
  std::string bucket;
  std::string prefix;
  Pages pages;
  std::map<std::string, Entry> entries;
  std::set<std::string> absent;
  /// Prefixes such as `run//` and `run/./`.
  std::set<std::string> beyond_paths;
  std::size_t probes = 0;
  std::size_t entered_subfolders = 0;
  bool is_begun = false;
  bool is_denied = false;
  bool is_noted = false;
  bool has_keys = false;
};

std::string prefix_above(const std::string& key) {
  return key.size() < 2 ? "" : key.substr(0, key.rfind('/', key.size() - 2) + 1);
}

Listings::Listings(std::shared_ptr<const Client> client, Place root)
    : client_(std::move(client)), root_(std::move(root)) {}

void Listings::forget() {
  const std::scoped_lock lock(root_mutex_, mutex_);
  knows_root_ = false;
  folders_.clear();
}

std::shared_ptr<Listings::Folder> Listings::folder_at(const std::string& prefix, bool is_within_root) {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<Folder>& folder = folders_[prefix];
  if (!folder) {
    ListQuery query{.bucket = bucket(), .prefix = prefix, .delimited = true};
    if (!is_within_root) query.page_keys = keys_around_root;
    query.may_be_denied = !is_within_root || (prefix == root_.prefix() && !prefix.empty());
    folder = std::make_shared<Folder>(query);
  }
  return folder;
}

bool Listings::is_listed(const std::string& prefix) {
  std::unique_lock lock(mutex_);
  const auto found = folders_.find(prefix);
  if (found == folders_.end()) return false;
  const std::shared_ptr<Folder> folder = found->second;
  lock.unlock();
  const std::lock_guard own(folder->mutex);
  return folder->is_whole();
}

std::optional<Entry> Listings::find(const std::string& path) {
  if (path == root_.key) return find_root();
  if (path.empty() || (lies_at_or_below(root_.key, path) && find_root()))
    return folder_entry(Place{.key = path}.prefix());
  const std::string prefix = prefix_above(path);
  const std::string name = path.substr(prefix.size());
  if (!lies_at_or_below(path, root_.key)) return find_in(prefix, name, false);
  const std::optional<Entry> above = find(prefix.substr(0, prefix.empty() ? 0 : prefix.size() - 1));
  return above && above->is_folder ? find_in(above->object.key, name, true) : std::nullopt;
}

std::optional<Entry> Listings::find_root() {
  const std::lock_guard root_lock(root_mutex_);
  if (knows_root_) return root_entry_;
  const std::shared_ptr<Folder> folder = folder_at(root_.prefix(), true);
  const std::lock_guard lock(folder->mutex);
  while (!folder->has_keys && !folder->pages.are_done()) folder->fetch_page(*client_);
  root_entry_.reset();
  if (folder->has_keys || root_.key.empty()) {
    root_entry_ = folder_entry(root_.prefix());
  } else if (std::optional<Object> object = client_->head(root_, true)) {
    root_entry_ = Entry{.object = std::move(*object)};
  } else if (folder->is_denied) {
    // It may be a folder, so the refusal stands. Asking again throws it, or gets through with renewed keys.
    folder->pages = Pages({.bucket = bucket(), .prefix = root_.prefix(), .delimited = true});
    while (!folder->has_keys && !folder->pages.are_done()) folder->fetch_page(*client_);
    if (folder->has_keys) root_entry_ = folder_entry(root_.prefix());
  }
  knows_root_ = true;
  return root_entry_;
}

std::optional<Entry> Listings::find_in(const std::string& prefix, const std::string& name, bool is_within_root) {
  if (is_within_root) list_siblings_ahead(prefix);
  const std::shared_ptr<Folder> folder = folder_at(prefix, is_within_root);
  const std::lock_guard lock(folder->mutex);
  const auto is_settled = [&] {
    return folder->entries.contains(name) || folder->absent.contains(name) || folder->is_whole();
  };
  // One more page for each name that is missed, so neither a few names nor many cost over twice the least.
  const bool wants_page = is_within_root || (!folder->is_begun && folder->probes >= single_probes);
  if (!is_settled() && wants_page && !folder->pages.are_done()) folder->fetch_page(*client_);
  if (!is_settled()) {
    ++folder->probes;
    if (std::optional<Entry> entry = probe(folder->prefix + name)) {
      folder->entries[name] = std::move(*entry);
    } else {
      folder->absent.insert(name);
    }
  }
  const auto found = folder->entries.find(name);
  return found == folder->entries.end() ? std::nullopt : std::optional(found->second);
}

std::optional<Entry> Listings::probe(const std::string& key) const {
  // The listing comes first, since a refused HEAD does not say that the keys are wrong.
  Pages pages({.bucket = bucket(), .prefix = key + '/', .delimited = true, .page_keys = 1, .may_be_denied = true});
  bool is_folder = false;
  while (!is_folder && !pages.are_done()) {
    const Listing page = pages.next(*client_);
    is_folder = !page.objects.empty() || !page.prefixes.empty();
  }
  if (is_folder) return folder_entry(key + '/');
  std::optional<Object> object = client_->head({bucket(), key}, true);
  return object ? std::optional(Entry{.object = std::move(*object)}) : std::nullopt;
}

std::map<std::string, Entry> Listings::entries(const std::string& path, const Entry& entry) {
  const bool is_within_root = lies_at_or_below(path, root_.key);
  const std::string& prefix = entry.object.key;
  if (is_within_root) list_siblings_ahead(prefix);
  const bool is_above_root = !is_within_root && prefix == prefix_above(root_.key);
  const std::optional<Entry> root = is_above_root ? find_root() : std::nullopt;
  const std::shared_ptr<Folder> folder = folder_at(prefix, is_within_root);
  const std::lock_guard lock(folder->mutex);
  folder->pages.resize(ListQuery().page_keys);
  while (!folder->pages.are_done()) folder->fetch_page(*client_);
  if (is_within_root) folder->require_nothing_beyond_paths(*client_);
  if (root) folder->entries[root_.key.substr(prefix.size())] = *root;
  if (folder->is_denied && current_work() != nullptr && !std::exchange(folder->is_noted, true)) {
    current_work()->note(fmt::format("{} may not be listed, so other files there are not seen (s3:ListBucket)",
                                     Place{bucket(), prefix}.string()));
  }
  return folder->entries;
}

// Some formats have a folder for each tensor, and a round trip for each in turn would take minutes.
void Listings::list_siblings_ahead(const std::string& prefix) {
  if (const std::lock_guard lock(mutex_); prefix == root_.prefix() || folders_.contains(prefix)) return;
  const std::shared_ptr<Folder> above = folder_at(prefix_above(prefix), true);
  std::vector<std::string> batch{prefix};
  {
    const std::scoped_lock lock(above->mutex, mutex_);
    // Each batch is as large as all before it, so at most half are listed in vain.
    const std::size_t most = above->entered_subfolders < subfolders_before_guessing ? 1 : above->entered_subfolders;
    for (const auto& [name, entry] : above->entries) {
      if (batch.size() >= most) break;
      const std::string& key = entry.object.key;
      if (entry.is_folder && key != prefix && !folders_.contains(key)) batch.push_back(key);
    }
    above->entered_subfolders += batch.size();
  }
  if (batch.size() == 1) return;
  std::vector<std::shared_ptr<Folder>> folders;
  for (const std::string& sibling : batch) folders.push_back(folder_at(sibling, true));
  client_->http()->pool().for_each(folders.size(), [&](std::size_t item) {
    const std::lock_guard lock(folders[item]->mutex);
    try {
      if (!folders[item]->is_begun) folders[item]->fetch_page(*client_);
    } catch (const Cancelled&) {
      throw;
    } catch (const Error&) {
      // It is met again if that folder is needed.
      if (item == 0) throw;
    }
  });
}

}  // namespace shardwright::s3
