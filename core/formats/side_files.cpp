#include "formats/side_files.hpp"

#include <fmt/format.h>

#include <array>
#include <set>

#include "base/file.hpp"
#include "base/text.hpp"
#include "transfer/checksum.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

constexpr int max_folder_depth = 8;

bool holds_weights(std::string name) {
  constexpr std::array endings{".safetensors", ".pt",      ".pth",   ".ckpt",      ".distcp",  ".h5",
                               ".msgpack",     ".ot",      ".onnx",  ".onnx_data", ".gguf",    ".ggml",
                               ".tflite",      ".mlmodel", ".keras", ".nemo",      ".pdparams"};
  name = lower(name);
  // A .bin may also be a tokenizer's or a trainer's arguments.
  const bool weights_bin = name.ends_with(".bin") &&
                           std::ranges::any_of(std::array{"model", "weight", "optimizer"},
                                               [&](const char* word) { return name.find(word) != std::string::npos; });
  return weights_bin || std::ranges::any_of(endings, [&](const char* ending) { return name.ends_with(ending); });
}

bool is_index(const std::string& name) {
  const std::size_t at = name.find(".index.");
  return name == manifest_name ||
         (name.ends_with(".json") && at != std::string::npos && holds_weights(name.substr(0, at)));
}

/// The Hugging Face cache keeps every file in a folder of blobs beside the snapshots.
bool leads_elsewhere(const fs::path& link, const fs::path& folder) {
  if (lies_within(link, folder)) return false;
  for (fs::path above = fs::canonical(link); above.has_relative_path(); above = above.parent_path()) {
    if (above.filename() == "blobs" && lies_within(folder, above.parent_path())) return false;
  }
  return true;
}

struct Found {
  std::vector<SideFile> side_files;
  std::vector<std::string> weights;
};

void scan(const fs::path& root, const std::string& below, int depth, Found& found) {
  for (const fs::path& path : list_folder(root / below)) {
    const std::string name = path.filename();
    if (fs::is_directory(path)) {
      if (name.starts_with('.') || fs::is_symlink(path) || depth == max_folder_depth) continue;
      Found inside;
      scan(root, below + name + "/", depth + 1, inside);
      if (inside.weights.empty()) {
        found.side_files.insert(found.side_files.end(), inside.side_files.begin(), inside.side_files.end());
      } else {
        found.weights.push_back(below + name + "/");
      }
    } else if (holds_weights(name)) {
      found.weights.push_back(below + name);
    } else if (!is_index(name) && fs::is_regular_file(path)) {
      found.side_files.push_back({below + name, static_cast<std::int64_t>(fs::file_size(path))});
    }
  }
}

}  // namespace

void find_side_files(Checkpoint& checkpoint) {
  Found found;
  scan(checkpoint.folder, "", 0, found);
  checkpoint.side_files = std::move(found.side_files);
  for (const SideFile& side : checkpoint.side_files) {
    // An upload could otherwise slip any file of this machine into the output, unseen.
    if (const fs::path path = checkpoint.folder / side.name;
        fs::is_symlink(path) && leads_elsewhere(path, checkpoint.folder))
      checkpoint.notes.push_back(fmt::format("{} is a link out of the folder, so {} is copied", one_line(side.name),
                                             fs::canonical(path).string()));
  }
  std::set<std::string> own;
  for (const StoredFile& file : checkpoint.files) own.insert(file.name);
  std::erase_if(found.weights, [&](const std::string& name) { return own.contains(name); });
  if (!found.weights.empty()) checkpoint.notes.push_back("other weights are left out: " + some_of(found.weights, 6));
}

fs::path path_of(const Checkpoint& checkpoint, const SideFile& side) {
  return side.source.empty() ? checkpoint.folder / side.name : side.source;
}

std::uint64_t stream_side_file(const Checkpoint& checkpoint, const SideFile& side,
                               const std::function<void(std::int64_t, std::span<const std::byte>)>& use) {
  if (!side.literal.empty()) {
    use(0, bytes_in(side.literal));
    return checksum_of(side.literal);
  }
  return stream_file(path_of(checkpoint, side), use);
}

std::string side_file_problem(const Checkpoint& checkpoint, const SideFile& side, std::uint64_t checksum) {
  if (side.checksum.value_or(checksum) == checksum) return {};
  return fmt::format("{}: the checksum fails, so it changed after it was written",
                     (checkpoint.folder / side.name).string());
}

}  // namespace shardwright
