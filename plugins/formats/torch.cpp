// One torch.save file, which may be a nested training state, or several with an index.
#include <algorithm>
#include <array>
#include <shardwright/files.hpp>
#include <shardwright/plugin.hpp>

#include "support/gatherer.hpp"

namespace {
using namespace shardwright;
namespace fs = std::filesystem;

constexpr std::array usual_names{"pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.bin"};

bool is_index(const fs::path& path) { return path.native().ends_with(".bin.index.json"); }

bool has_ending(const fs::path& path) {
  std::string ending = path.extension();
  for (char& letter : ending) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return ending == ".pt" || ending == ".pth" || ending == ".ckpt";
}

/// The file to read in a folder; empty if there is none, or a choice. As in transformers, safetensors win.
fs::path file_in(const fs::path& folder) {
  std::vector<fs::path> files = list_folder(folder);
  const auto is_other_kind = [](const fs::path& path) {
    return path.extension() == ".safetensors" || path.native().ends_with(".safetensors.index.json");
  };
  if (std::ranges::any_of(files, is_other_kind)) return {};
  for (const char* name : usual_names) {
    if (fs::exists(folder / name)) return folder / name;
  }
  std::erase_if(files, [](const fs::path& path) {
    return !has_ending(path) || !fs::is_regular_file(path) || path.filename().native().starts_with("latest") ||
           path.native().ends_with("_states.pt");
  });
  return files.size() == 1 ? files.front() : fs::path();
}

void add_file(Gatherer& gatherer, const std::string& name) {
  const auto file = gatherer.add_file(name);
  if (!file) return;
  torch::reading(gatherer.path_of(*file), [&] {
    const torch::Archive archive(gatherer.path_of(*file));
    if (!archive.root().is_mapping()) {
      throw Error("it holds no state dict, but a lone tensor, a list or a whole pickled object",
                  {.works = "torch.save(model.state_dict(), ...)"});
    }
    gatherer.add_state({}, archive.root(), archive, *file);
  });
}

void add_indexed_files(Gatherer& gatherer, const fs::path& path) {
  const Data index = read_json_file(path);
  std::set<std::string> names;
  for (const auto& entry : index.at("weight_map").as_table()) names.insert(entry.second.as_text());
  for (const std::string& name : names) {
    require_inside_folder(name, path);
    add_file(gatherer, name);
  }
  std::set<std::string> held;
  for (const StoredTensor& tensor : gatherer.checkpoint().tensors) held.insert(tensor.name);
  for (const auto& [tensor, file] : index["weight_map"].as_table()) {
    if (held.contains(tensor)) continue;
    throw Error("the tensor " + tensor + " is missing",
                {.where = path.string(),
                 .cause = "the index puts it in " + file.as_text() +
                          (fs::exists(path.parent_path() / file.as_text()) ? ", which does not hold it"
                                                                           : ", which is missing")});
  }
}

class Torch final : public Format {
 public:
  int recognise(const fs::path& path) const override {
    if (fs::is_directory(path)) return file_in(path).empty() ? 0 : 2;
    if (is_index(path)) return 2;
    return has_ending(path) || path.extension() == ".bin" || path.extension() == ".tar" ? 1 : 0;
  }

  Checkpoint read(const fs::path& given) const override {
    const fs::path path = fs::is_directory(given) ? file_in(given) : fs::absolute(given);
    Gatherer gatherer(path.parent_path());
    // A lone file's neighbours may be anything, so only the usual names bring them along.
    if (!fs::is_directory(given) && std::ranges::count(usual_names, path.filename().native()) == 0) {
      gatherer.provenance().side_folder.clear();
      if (const fs::path config = path.parent_path() / "config.json"; fs::is_regular_file(config))
        gatherer.checkpoint().side_files.push_back(
            {config.filename(), static_cast<std::int64_t>(fs::file_size(config))});
    }
    is_index(path) ? add_indexed_files(gatherer, path) : add_file(gatherer, path.filename());
    return gatherer.finish();
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("torch", registry) { registry.add<Torch>("torch"); }
