// One torch.save file, which may be a nested training state, or several with an index.
#include <algorithm>
#include <array>
#include <shardwright/files.hpp>
#include <shardwright/plugin.hpp>
#include <shardwright/text.hpp>

#include "support/gatherer.hpp"

namespace {
using namespace shardwright;

constexpr std::array model_names{"pytorch_model.bin", "pytorch_model.bin.index.json", "diffusion_pytorch_model.bin",
                                 "diffusion_pytorch_model.bin.index.json"};

bool is_index(const Location& path) { return path.string().ends_with(".bin.index.json"); }

bool has_ending(const Location& path) {
  const std::string ending = lower(path.extension().native());
  return ending == ".pt" || ending == ".pth" || ending == ".ckpt" || ending == ".bin" || ending == ".tar";
}

/// One file, its index, or the first of several.
bool is_models_safetensors(const Location& path) {
  const std::string name = path.filename();
  return name.find(".safetensors") != std::string::npos &&
         std::ranges::any_of(std::array{"model", "diffusion_pytorch_model"}, [&](const std::string& stem) {
           return name.starts_with(stem + ".safetensors") || name.starts_with(stem + "-0");
         });
}

/// The file that a library would load of a folder; empty if there is none. As in transformers, safetensors win.
Location file_in(const Location& folder) {
  if (std::ranges::any_of(list_folder(folder), is_models_safetensors)) return {};
  const bool has_safe_adapter = exists(folder / "adapter_model.safetensors");
  const Location adapter = folder / (has_safe_adapter ? "adapter_model.safetensors" : "adapter_model.bin");
  for (const char* name : model_names) {
    Location model = folder / name;
    if (!lexists(model)) continue;
    // Beside an adapter, TRL saves a value head under the name of a whole model.
    if (!is_regular_file(adapter) || (exists(folder / "config.json") && (is_index(model) || !is_regular_file(model) ||
                                                                         file_size(model) > file_size(adapter))))
      return model;
  }
  return !has_safe_adapter && exists(adapter) ? adapter : Location();
}

void add_file(Gatherer& gatherer, const std::string& name, const AwaitTurn& await_turn = {}) {
  const auto use = [&](const torch::Archive& archive, std::size_t file) {
    if (!archive.root().is_mapping()) {
      throw Error("it holds no state dict, but a lone tensor, a list or a whole pickled object",
                  {.works = "torch.save(model.state_dict(), ...)"});
    }
    gatherer.add_state({}, archive.root(), archive, file);
  };
  gatherer.add_archive(name, {}, use, await_turn);
}

void add_indexed_files(Gatherer& gatherer, const Location& path) {
  const Data index = read_json_file(path);
  std::set<std::string> names;
  for (const auto& entry : index.at("weight_map").as_table()) names.insert(entry.second.as_text());
  const std::vector in_order(names.begin(), names.end());
  side_by_side(path, in_order.size(), [&](std::size_t f, const AwaitTurn& await_turn) {
    require_inside_folder(in_order[f], path);
    add_file(gatherer, in_order[f], await_turn);
  });
  std::set<std::string> held;
  for (const StoredTensor& tensor : gatherer.checkpoint().tensors) held.insert(tensor.name);
  for (const auto& [tensor, file] : index["weight_map"].as_table()) {
    if (held.contains(tensor)) continue;
    throw Error(
        "the tensor " + tensor + " is missing",
        {.where = path.string(),
         .cause = "the index puts it in " + file.as_text() +
                  (exists(path.parent_path() / file.as_text()) ? ", which does not hold it" : ", which is missing")});
  }
}

class Torch final : public Format {
 public:
  int recognise(const Location& path) const override {
    if (is_directory(path)) return file_in(path).empty() ? 0 : 2;
    if (is_index(path)) return 2;
    return has_ending(path) ? 1 : 0;
  }

  Checkpoint read(const Location& given) const override {
    const Location path = is_directory(given) ? file_in(given) : absolute(given);
    Gatherer gatherer(path.parent_path());
    is_index(path) ? add_indexed_files(gatherer, path) : add_file(gatherer, path.filename());
    return gatherer.finish();
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("torch", registry) { registry.add<Torch>("torch"); }
