#include "hub_cache.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/files.hpp>
#include <shardwright/text.hpp>

#include "bounds.hpp"
#include "file_names.hpp"
#include "hub_home.hpp"
#include "run_names.hpp"

namespace shardwright::huggingface {
namespace fs = std::filesystem;
namespace {

constexpr std::string_view folder_prefix = "models--";

fs::path cache_folder() { return place_in_home({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, "hub"); }

/// Also keeps what is printed as a command free of anything that a shell would act on.
bool is_plain_word(const std::string& word) {
  const auto allowed = [](unsigned char c) { return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.'; };
  return !word.empty() && word.front() != '.' && word.front() != '-' && std::ranges::all_of(word, allowed);
}

/// A branch may have slashes, as `refs/pr/1` does.
bool is_revision(const std::string& revision) { return std::ranges::all_of(split(revision, '/'), is_plain_word); }

std::string download_command(const std::string& repository, const std::string& revision) {
  return fmt::format("hf download {}{}", repository, revision == "main" ? "" : " --revision " + revision);
}

std::string hub_address(const std::vector<std::string>& words, const std::string& revision) {
  const std::string repository = words.size() == 2 ? join(words, "/") : "OWNER/" + words.front();
  if (revision == "main") return "hf://" + repository;
  return fmt::format("hf://{}@{}", repository,
                     revision.starts_with("refs/pr/") ? revision : join(split(revision, '/'), "%2F"));
}

std::string repository_of(const fs::path& folder) {
  std::string name = folder.filename();
  if (!name.starts_with(folder_prefix)) return {};
  name.erase(0, folder_prefix.size());
  if (const std::size_t at = name.find("--"); at != std::string::npos) name.replace(at, 2, "/");
  return std::ranges::all_of(split(name, '/'), is_plain_word) ? name : "";
}

fs::path snapshot_of(const fs::path& repository, std::string revision) {
  std::error_code unreadable;
  if (const fs::path reference = repository / "refs" / revision; fs::is_regular_file(reference, unreadable)) {
    revision = read_text_file(reference, 4096);
    revision.erase(revision.find_last_not_of(" \r\n") + 1);
  }
  const fs::path snapshot = repository / "snapshots" / revision;
  return is_plain_word(revision) && fs::is_directory(snapshot, unreadable) ? snapshot : fs::path();
}

/// "gpt2" for "openai-community/gpt2", or a slip of the fingers.
std::string similar_in_cache(const std::string& name) {
  if (!fs::is_directory(cache_folder())) return {};
  std::vector<std::string> cached;
  for (const fs::path& folder : list_folder(cache_folder())) {
    cached.push_back(repository_of(folder));
    if (cached.back().ends_with("/" + name)) return cached.back();
  }
  return nearest(name, cached);
}

/// An entry beside the first part of the path that is not there, which may have been meant. Empty if none is close.
fs::path similar_on_disk(const Location& place) {
  if (!place.is_local()) return {};
  const fs::path& path = place.path();
  fs::path missing = path.has_filename() ? path : path.parent_path();
  std::error_code absent;
  while (missing.has_parent_path() && missing.has_relative_path() && !fs::exists(missing.parent_path(), absent))
    missing = missing.parent_path();
  std::vector<std::string> names;
  try {
    for (const fs::path& entry : list_folder(missing.has_parent_path() ? missing.parent_path() : "."))
      names.push_back(entry.filename());
  } catch (const Error&) {
    return {};
  }
  const std::string name = nearest(missing.filename().native(), names);
  if (name.empty()) return {};
  const fs::path meant = (missing.parent_path() / name / path.lexically_relative(missing)).lexically_normal();
  return fs::exists(meant, absent) ? (meant / "").parent_path() : fs::path();
}

/// `runs/llama` has the form of a name on the Hub, where nobody will find it.
bool may_be_on_hub(const std::vector<std::string>& words, const Location& base) {
  // Only the Hub's first models have no owner.
  if (words.size() == 1) return name_fits(words[0], {"gpt2*", "*bert*-*", "distil*", "t5-*", "xl*-*", "openai-gpt"});
  const bool is_usual_folder =
      is_working_folder(words[0]) || name_fits(words[0], {"run", "out", "model", "models", "checkpoint", "ckpt*",
                                                          "results", "saves", "experiments", "weights", "work_dirs"});
  return !is_usual_folder && !is_directory(base / words[0]) && finality_of(words[1]) == 0 &&
         !name_fits(words[1], {"checkpoint[-_][0-9]*", "*step[-_0-9]*[0-9]", "iter_[0-9]*"});
}

[[noreturn]] void refuse_missing_path(const Location& path, const std::string& where) {
  const fs::path similar = similar_on_disk(path);
  const std::string otherwise =
      path.is_local() ? "" : "the whole name of a folder or file that is there, in its own case";
  std::error_code absent;
  throw Error(fmt::format("cannot find the model {}", path.string()),
              {.where = where,
               .cause = is_symlink(path, absent) ? "it is a link to something that does not exist"
                                                 : "there is no such folder or file",
               .works = similar.empty() ? otherwise : similar.string() + ", which is there"});
}

}  // namespace

Location locate_model(const Registry& registry, const std::string& name, const Location& base,
                      const std::string& where) {
  Location path = typed_location(registry, name, base);
  if (!name.empty() && exists(path)) {
    const fs::path snapshot = path.is_local() ? snapshot_of(path.path(), "main") : fs::path();
    return snapshot.empty() ? path : Location(snapshot);
  }
  const std::vector<std::string> halves = split(name, '@');
  const std::vector<std::string> words = split(halves.front(), '/');
  const std::string revision = halves.size() == 2 ? halves.back() : "main";
  if (halves.size() > 2 || words.size() > 2 || !std::ranges::all_of(words, is_plain_word) || !is_revision(revision))
    refuse_missing_path(path, where);
  if (fs::path snapshot = snapshot_of(cache_folder() / (std::string(folder_prefix) + join(words, "--")), revision);
      !snapshot.empty())
    return snapshot;
  if (name.ends_with(".json") || is_weights_file(name) || is_symlink(path) || !similar_on_disk(path).empty())
    refuse_missing_path(path, where);
  std::vector<std::string> remedies;
  if (halves.size() == 2 || may_be_on_hub(words, base)) {
    remedies.push_back(download_command(halves.front(), revision));
    remedies.push_back(hub_address(words, revision) + ", which is read from the Hub without a copy");
  }
  if (const std::string similar = similar_in_cache(halves.front()); !similar.empty() && similar != name)
    remedies.push_back(similar + ", which is in the cache");
  if (remedies.empty()) refuse_missing_path(path, where);
  throw Error(fmt::format("cannot find the model {}", name),
              {.where = where,
               .cause = fmt::format("{} is no folder or file, and the Hugging Face cache ({}) has no such model",
                                    path.string(), cache_folder().string()),
               .works = join(remedies, "\n         or ")});
}

fs::path repository_around(const fs::path& folder) {
  for (fs::path above = folder.parent_path(); above.has_relative_path(); above = above.parent_path()) {
    if (above.filename() == "snapshots" && !repository_of(above.parent_path()).empty()) return above.parent_path();
  }
  return {};
}

std::string download_command_for(const Location& snapshot) {
  if (!snapshot.is_local()) return {};
  const fs::path folder = spelt_out(snapshot).path();
  const fs::path repository = repository_around(folder);
  if (repository.empty()) return {};
  // Another revision's files would go to another snapshot.
  const std::string commit = *folder.lexically_relative(repository / "snapshots").begin();
  const bool is_main = snapshot_of(repository, "main").filename() == commit || !is_plain_word(commit);
  return download_command(repository_of(repository), is_main ? "main" : commit);
}

}  // namespace shardwright::huggingface
