// Making a draft's files appear. A bucket changes one object at a time, so the order is what keeps it safe.
#include <fmt/format.h>

#include <array>
#include <atomic>
#include <shardwright/finder.hpp>
#include <shardwright/text.hpp>
#include <shardwright/work.hpp>

#include "draft.hpp"
#include "leftovers.hpp"

namespace shardwright::s3 {
namespace {

/// A machine that is late may set aside a new file which has the bytes of the old one.
constexpr int max_rounds = 16;

Error changed_meanwhile(const Target& target) {
  return Error(target.string() + " changed while the output was being put there",
               {.cause = "something else is writing there", .works = "the same command again, once nothing is"});
}

Error holds_other_files(const Target& target, const std::string& name) {
  return Error(target.string() + " holds another job's files",
               {.cause = fmt::format("its {} differs from this job's", one_line(name)), .works = "another folder"});
}

bool is_folder_mark(const Target::Files::value_type& file) { return file.first.ends_with('/'); }

}  // namespace

// Each file there must be one that this job has published, or one that it was allowed to replace.
bool BucketDraft::owns_target() const {
  const std::optional<Record>& earlier = lease_.earlier();
  if (!earlier || earlier->publishers.empty() || (!is_started_ && earlier->job != record_.job)) return false;
  if (!record_.share.empty()) return earlier->job == record_.job;
  const Target::Files files = is_finished_ ? judged_ : target_.files();
  const std::vector<std::pair<std::string, std::string>> all(files.begin(), files.end());
  std::atomic<bool> has_own = false;
  std::atomic<bool> has_other = false;
  bucket_.for_each(all.size(), [&](std::size_t item) {
    const auto& [name, etag] = all[item];
    if (has_other || name.ends_with('/')) return;
    const auto object = bucket_.head(target_.key_of(name));
    if (object && earlier->publishers.contains(object->mark.draft) && object->mark.name == md5_of(name)) {
      has_own = true;
    } else if (!earlier->replaced.contains(name) || earlier->replaced.at(name) != etag) {
      has_other = true;
    }
  });
  return has_own && !has_other;
}

void BucketDraft::begin_publishing() {
  record_.publishers.insert(record_.draft);
  lease_.save(record_);
}

bool BucketDraft::add_side_by_side(const std::vector<std::string>& names, bool may_replace) {
  std::vector<std::pair<std::string, std::string>> places;
  for (const std::string& name : names) {
    if (!file(name).staged_key.empty()) places.emplace_back(name, target_.key_of(name));
  }
  std::map<std::string, Upload> copies;
  for (const Upload& upload : begin_uploads(places)) copies[upload.key] = upload;
  if (!copies.empty()) lease_.save(record_);
  std::mutex mutex;
  bool has_all = true;
  bucket_.for_each(names.size(), [&](std::size_t item) {
    const UploadedFile& one = file(names[item]);
    const Upload& upload = one.staged_key.empty() ? one.upload : copies.at(target_.key_of(one.name));
    const bool is_added = target_.add(one, upload, record_.draft, may_replace);
    const std::lock_guard lock(mutex);
    if (is_added) record_.uploads.erase(upload.id);
    has_all = has_all && is_added;
  });
  return has_all;
}

// Such a file came after the upload began, which it may have spoiled. The next run stages that one.
void BucketDraft::require_no_upload_to(const Target::Files& doomed) const {
  for (const auto& entry : doomed) {
    if (!numbers_.contains(entry.first)) continue;
    const UploadedFile& one = file(entry.first);
    if (one.staged_key.empty() && !one.is_complete) throw changed_meanwhile(target_);
  }
}

bool BucketDraft::is_target_untouched() const {
  Target::Files now = target_.files();
  Target::Files before = judged_;
  for (Target::Files* files : {&now, &before}) files->erase(std::string(unfinished_name));
  return now == before;
}

// It is an upload like the others. So a job that has lost the output cannot add it, and a server that will not complete
// an upload says so before anything is deleted.
void BucketDraft::add_marker() {
  const std::string marker(unfinished_name);
  may_have_marked_ = true;
  // Some servers have no room for a folder beside an object of its name.
  if (judged_.contains("") && !target_.remove(judged_, {})) throw changed_meanwhile(target_);
  if (!add_side_by_side({marker}, judged_.contains(marker))) throw changed_meanwhile(target_);
}

// The further files, then the weights, then one by one the files that make a loader take those for a model.
void BucketDraft::add_all() {
  std::map<std::size_t, std::vector<std::string>> stages;
  for (const auto& entry : numbers_) {
    const std::string& name = entry.first;
    const std::size_t turn = turn_of(name, last_names_);
    if (name != unfinished_name) stages[turn > 0 ? turn + 1 : file(name).grows ? 0 : 1].push_back(name);
  }
  for (const auto& stage : stages) {
    if (!add_side_by_side(stage.second, false)) throw changed_meanwhile(target_);
  }
}

void BucketDraft::publish(bool replace) {
  if (!is_finished_) finish({});
  const CurrentWork none(nullptr);
  if (target_.files() != judged_) throw changed_meanwhile(target_);
  if (!replace && !std::ranges::all_of(judged_, is_folder_mark))
    throw Error(target_.string() + " already exists", {.works = "another output"});
  Target::Files old = replace ? judged_ : Target::Files();
  record_.replaced = old;
  std::erase_if(old, [&](const auto& entry) {
    const std::string& name = entry.first;
    const bool is_published = numbers_.contains(name) && file(name).is_complete && file(name).staged_key.empty();
    return name.empty() || name == unfinished_name || is_published;
  });
  require_no_upload_to(old);
  begin_publishing();
  add_marker();
  // All of the old output goes before any of the new one comes, so the two never mix.
  if (!target_.remove(old, last_names_)) throw changed_meanwhile(target_);
  add_all();
  const Target::Files now = target_.files();
  lease_.require_held();
  if (!std::ranges::all_of(numbers_, [&](const auto& entry) { return now.contains(entry.first); }))
    throw changed_meanwhile(target_);
  is_kept_ = true;
  bucket_.for_each(2, [&](std::size_t item) {
    item == 0 ? bucket_.remove(target_.key_of(std::string(unfinished_name))) : clear_shares(bucket_, record_);
  });
  forget_target();
  clear();
}

bool BucketDraft::is_in_target(const std::string& name) const {
  return target_.has_bytes_of(file(name), record_.draft).value_or(false);
}

std::vector<std::string> BucketDraft::lacking_among(const std::vector<std::string>& names,
                                                    const std::set<std::string>& to_replace) const {
  std::vector<std::string> lacking = names;
  bucket_.for_each(names.size(), [&](std::size_t item) {
    if (to_replace.contains(names[item])) return;
    const std::optional<bool> is_same = target_.has_bytes_of(file(names[item]), record_.draft);
    if (is_same == false) throw holds_other_files(target_, names[item]);
    if (is_same == true) lacking[item].clear();
  });
  std::erase(lacking, "");
  return lacking;
}

void BucketDraft::publish_files(const std::vector<std::string>& names, bool replace) {
  if (!is_finished_) finish({});
  const CurrentWork none(nullptr);
  std::set<std::string> to_replace(replace ? names.begin() + 1 : names.end(), names.end());
  // Each is added where nothing is; what is there already must be the same. Not every server would check that, and one
  // may report a file as added that another machine's request has overtaken. So it ends only once all are seen there.
  std::vector<std::string> lacking = lacking_among(names, to_replace);
  begin_publishing();
  for (int round = 0; !lacking.empty(); ++round, lacking = lacking_among(names, to_replace)) {
    if (round == max_rounds) throw changed_meanwhile(target_);
    // The first file settles which of two jobs has the folder. The weights come last.
    std::array<std::vector<std::string>, 3> stages;
    for (const std::string& name : lacking)
      stages[name == names.front() ? 0 : file(name).grows ? 1 : 2].push_back(name);
    for (std::size_t s = 0; s < stages.size() && add_side_by_side(stages[s], replace && s > 0); ++s) {
      for (const std::string& name : stages[s]) to_replace.erase(name);
      // Files cannot be taken back, since other machines count on them. So the next run has to know that they are its
      // own.
      is_kept_ = true;
    }
  }
  is_kept_ = true;
  // The host looks for replaced checkpoints next. If that listing fails, the record must still be there.
  forget_target();
  volume_.list(path_);
  lease_.require_held();
  clear();
}

SharedTarget::Versions BucketDraft::versions_of(const std::vector<std::string>& names) const {
  const Target::Files files = target_.files();
  Versions versions;
  for (const std::string& name : names) {
    if (files.contains(name)) versions[name] = files.at(name);
  }
  return versions;
}

void BucketDraft::set_aside(const Versions& files, const std::string& index) {
  lease_.require_held();
  require_no_upload_to(files);
  target_.move_into(std::string(aside_prefix) + usual_etag(file(index).sent).substr(1, 16), files, last_names_);
}

void BucketDraft::delete_aside(const std::string& subfolder) {
  const CurrentWork none(nullptr);
  target_.remove_subfolder(subfolder);
  forget_target();
}

}  // namespace shardwright::s3
