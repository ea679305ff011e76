#include "target.hpp"

#include <array>
#include <atomic>
#include <shardwright/text.hpp>

namespace shardwright::s3 {
namespace {

/// The volume hides drafts, keys that no path can name, and Hadoop's marks for folders.
bool is_shown(const std::string& name, std::int64_t size_bytes) {
  const std::vector<std::string> steps = split(name, '/');
  for (std::size_t s = 0; s < steps.size(); ++s) {
    const std::string& step = steps[s];
    const bool is_folder = s + 1 < steps.size();
    if (step == "." || step == "..") return false;
    if (is_folder && (step.empty() || (step.starts_with('.') && step.ends_with(".partial")))) return false;
  }
  return !name.empty() && !(size_bytes == 0 && name.ends_with("_$folder$")) && !(size_bytes > 0 && name.ends_with('/'));
}

/// Another with the same bytes has the same ETag, but not the same mark.
bool is_still_there(const Bucket& bucket, const Object& object) {
  const auto now = bucket.head(object.key);
  return now && now->etag == object.etag && now->mark.draft == object.mark.draft;
}

}  // namespace

std::size_t turn_of(const std::string& name, const std::vector<std::string>& last_names) {
  for (std::size_t turn = last_names.size(); turn > 0; --turn) {
    if (('/' + name).ends_with('/' + last_names[turn - 1])) return turn;
  }
  return 0;
}

Target::Target(Bucket bucket, std::string key, bool is_object)
    : bucket_(std::move(bucket)), key_(std::move(key)), prefix_(bucket_.place(key_).prefix()), is_object_(is_object) {}

Target::Files Target::files() const {
  Files files;
  for (Object& object : bucket_.list(prefix_)) {
    if (std::string name = object.key.substr(prefix_.size()); is_shown(name, object.size_bytes))
      files[std::move(name)] = std::move(object.etag);
  }
  if (const auto lone = is_object_ && files.empty() ? bucket_.head(key_) : std::nullopt) files[""] = lone->etag;
  return files;
}

bool Target::remove(const Files& files, const std::vector<std::string>& last_names) const {
  std::array<std::vector<Object>, 2> stages;
  for (const auto& [name, etag] : files)
    stages[turn_of(name, last_names) > 0 ? 0 : 1].push_back({.key = key_of(name), .etag = etag});
  std::atomic<bool> were_unchanged = true;
  for (const std::vector<Object>& objects : stages) {
    bucket_.for_each(objects.size(), [&](std::size_t item) {
      // An object that marks a folder has no contents to lose, and on some servers no ETag.
      if (objects[item].key.ends_with('/')) return bucket_.remove(objects[item].key);
      if (!bucket_.remove_unchanged(objects[item])) were_unchanged = false;
    });
  }
  return were_unchanged;
}

bool Target::has_from(const std::string& draft, const std::string& key, std::int64_t size_bytes) const {
  const auto object = bucket_.head(key);
  return object && object->mark.draft == draft && object->size_bytes == size_bytes;
}

bool Target::add(const UploadedFile& file, const Upload& copy, const std::string& draft, bool may_replace) const {
  const bool is_staged = !file.staged_key.empty();
  if (file.is_complete && !is_staged) return true;
  // The same parts give the same ETag.
  const Parts parts =
      is_staged ? bucket_.copy_parts({file.staged_key, file.size_bytes}, copy, file.part_bytes) : file.sent;
  const std::string refusal = bucket_.complete(is_staged ? copy : file.upload, parts, may_replace);
  if (refusal.empty() || has_from(draft, key_of(file.name), file.size_bytes)) return true;
  if (refusal == "PreconditionFailed" || is_staged || bucket_.head(key_of(file.name))) return false;
  throw bucket_.upload_is_gone(file.upload);
}

std::optional<bool> Target::has_bytes_of(const UploadedFile& file, const std::string& draft) const {
  const auto object = bucket_.head(key_of(file.name));
  if (!object) return std::nullopt;
  if (object->size_bytes != file.size_bytes) return false;
  if (!file.grows && object->mark.draft == draft) return true;
  if (file.is_complete) {
    const auto staged = file.staged_key.empty() ? std::nullopt : bucket_.head(file.staged_key);
    return staged && staged->etag == object->etag;
  }
  if (object->etag == usual_etag(file.sent)) return true;
  // Another tool, other parts or encryption give the same bytes another ETag.
  for (const auto& [number, part] : file.sent) {
    const std::optional<std::string> bytes = bucket_.read(*object, number * file.part_bytes, part.size_bytes);
    if (!bytes) return is_still_there(bucket_, *object) ? std::optional(false) : has_bytes_of(file, draft);
    if (md5_of(*bytes) != part.md5) return false;
  }
  return true;
}

void Target::move_into(const std::string& subfolder, const Files& files,
                       const std::vector<std::string>& last_names) const {
  const std::vector<std::pair<std::string, std::string>> all(files.begin(), files.end());
  // Other machines of this job may be doing the same, and may have put new files in the place of some by now.
  std::vector<std::optional<Object>> copied(all.size());
  bucket_.for_each(all.size(), [&](std::size_t item) {
    const auto object = bucket_.head(key_of(all[item].first));
    if (!object || object->etag != all[item].second) return;
    try {
      bucket_.copy(*object, key_of(subfolder + '/' + all[item].first));
      copied[item] = object;
    } catch (const Error&) {
      if (is_still_there(bucket_, *object)) throw;
    }
  });
  // Copying takes long, and not every server has conditional deletes.
  bucket_.for_each(all.size(), [&](std::size_t item) {
    if (std::optional<Object>& object = copied[item]; object && !is_still_there(bucket_, *object)) object.reset();
  });
  Files left;
  for (std::size_t item = 0; item < all.size(); ++item) {
    if (copied[item]) left.insert(all[item]);
  }
  remove(left, last_names);
}

void Target::remove_subfolder(const std::string& subfolder) const {
  const std::string below = key_of(subfolder) + '/';
  const std::vector<Upload> copies = bucket_.uploads_below(below);
  bucket_.for_each(copies.size(), [&](std::size_t item) { bucket_.abort(copies[item]); });
  bucket_.remove_all(bucket_.list(below));
}

}  // namespace shardwright::s3
