#include "formats/hub_cache.hpp"

#include <fmt/format.h>

#include <cstdlib>
#include <shardwright/error.hpp>

#include "base/file.hpp"
#include "base/text.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

constexpr std::string_view folder_prefix = "models--";

/// In huggingface_hub's order of precedence.
fs::path cache_folder() {
  const std::pair<const char*, const char*> places[] = {
      {"HF_HUB_CACHE", ""}, {"HUGGINGFACE_HUB_CACHE", ""}, {"HF_HOME", "hub"}, {"XDG_CACHE_HOME", "huggingface/hub"}};
  for (const auto& [variable, below] : places) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != 0) return typed_path(value, {}) / below;
  }
  return typed_path("~/.cache/huggingface/hub", {});
}

/// Also keeps what is printed as a command free of anything that a shell would act on.
bool is_plain_word(const std::string& word) {
  const auto allowed = [](unsigned char c) { return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.'; };
  return !word.empty() && word.front() != '.' && word.front() != '-' && std::ranges::all_of(word, allowed);
}

std::string download_command(const std::string& repository, const std::string& revision) {
  return fmt::format("hf download {}{}", repository, revision == "main" ? "" : " --revision " + revision);
}

std::string repository_of(const fs::path& folder) {
  std::string name = folder.filename();
  if (!name.starts_with(folder_prefix)) return {};
  name.erase(0, folder_prefix.size());
  if (const std::size_t at = name.find("--"); at != std::string::npos) name.replace(at, 2, "/");
  return std::ranges::all_of(split(name, '/'), is_plain_word) ? name : "";
}

fs::path snapshot_of(const fs::path& repository, std::string revision) {
  if (const fs::path reference = repository / "refs" / revision; fs::is_regular_file(reference)) {
    revision = read_text_file(reference, 4096);
    revision.erase(revision.find_last_not_of(" \r\n") + 1);
  }
  const fs::path snapshot = repository / "snapshots" / revision;
  return is_plain_word(revision) && fs::is_directory(snapshot) ? snapshot : fs::path();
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

}  // namespace

fs::path locate_model(const std::string& name, const fs::path& base, const std::string& where) {
  fs::path path = typed_path(name, base);
  if (!name.empty() && fs::exists(path)) {
    const fs::path snapshot = snapshot_of(path, "main");
    return snapshot.empty() ? path : snapshot;
  }
  const std::vector<std::string> halves = split(name, '@');
  const std::vector<std::string> words = split(halves.front(), '/');
  const std::string revision = halves.size() == 2 ? halves.back() : "main";
  const bool is_file = name.ends_with(".json") || name.ends_with(".safetensors");
  if (is_file || halves.size() > 2 || words.size() > 2 || !std::ranges::all_of(words, is_plain_word) ||
      !is_plain_word(revision)) {
    throw Error(fmt::format("cannot find the model {}", path.string()),
                {.where = where, .cause = "there is no such folder or file"});
  }
  if (fs::path snapshot = snapshot_of(cache_folder() / (std::string(folder_prefix) + join(words, "--")), revision);
      !snapshot.empty())
    return snapshot;
  const std::string similar = similar_in_cache(halves.front());
  throw Error(fmt::format("cannot find the model {}", name),
              {.where = where,
               .cause = fmt::format("{} is no folder or file, and the Hugging Face cache ({}) has no such model",
                                    path.string(), cache_folder().string()),
               .works = download_command(halves.front(), revision) +
                        (similar.empty() ? "" : fmt::format("\n         or {}, which is in the cache", similar))});
}

std::string download_command_for(const fs::path& snapshot) {
  const std::string repository = repository_of(snapshot.parent_path().parent_path());
  return repository.empty() ? "" : download_command(repository, "main");
}

}  // namespace shardwright
