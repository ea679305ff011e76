// A Hugging Face folder, one safetensors file, or a config.json alone.
#include <fmt/format.h>

#include <map>
#include <set>
#include <shardwright/error.hpp>
#include <shardwright/files.hpp>
#include <shardwright/finder.hpp>
#include <shardwright/safetensors.hpp>
#include <shardwright/text.hpp>
#include <unordered_map>
#include <unordered_set>

#include "../extensions.hpp"
#include "file_names.hpp"
#include "hub_cache.hpp"
#include "library_files.hpp"

namespace shardwright::huggingface {
namespace fs = std::filesystem;
namespace {

/// A file takes one write at a time, so all but small models are spread over several.
std::int64_t usual_file_bytes(const Plan& plan) {
  std::int64_t eighth = 0;
  for (const PlannedTensor& tensor : plan.tensors) eighth += bytes_of(tensor.dtype, count(tensor.shape)) / 8;
  return std::clamp<std::int64_t>(eighth, 1'000'000'000, 5'000'000'000);
}

bool ends_in(const Location& path, std::string_view ending) { return lower(path.string()).ends_with(ending); }

bool is_safetensors_index(const Location& path) {
  const auto name = weights_name(path.filename().native());
  return name && name->is_index && name->ending == "safetensors";
}

Checkpoint header_of(const Location& folder, const std::string& name, const AwaitTurn& await_turn) {
  const Location path = folder / name;
  if (!exists(path)) {
    const std::string download = download_command_for(folder);
    throw Error(fmt::format("{} is missing", path.string()),
                {.cause = is_symlink(path) ? "it is a link to a file that does not exist"
                                           : "it is one of the model's files of weights",
                 .works = download.empty() ? "download or copy it again" : download});
  }
  Checkpoint header = read_safetensors(path, await_turn);
  if (header.metadata.has("DCP_SHARDING_INFO")) {
    throw Error(fmt::format("{} holds one rank's shards, not whole tensors", path.string()),
                {.works = fmt::format("the whole folder that it was written in, with its {}", manifest_name)});
  }
  return header;
}

void add_metadata(Checkpoint& checkpoint, const Data& metadata) {
  for (const auto& [key, value] : metadata.as_table()) {
    if (key != "format") checkpoint.metadata.set(key, value);
  }
  if (std::ssize(checkpoint.metadata.as_table()) >= max_metadata_keys)
    throw Error(
        fmt::format("{} has {} keys of metadata or more", checkpoint.folder.string(), with_commas(max_metadata_keys)));
}

/// `index` is the file that lists them, if any does.
void add_files(Checkpoint& checkpoint, const std::vector<std::string>& names, const Location& index = {}) {
  std::vector<std::vector<StoredTensor>> by_file(names.size());
  std::unordered_map<std::string_view, std::size_t> file_of;
  std::size_t tensors = 0;
  side_by_side(checkpoint.folder, names.size(), [&](std::size_t f, const AwaitTurn& await_turn) {
    if (!index.empty()) require_inside_folder(names[f], index);
    Checkpoint header = header_of(checkpoint.folder, names[f], await_turn);
    await_turn();
    add_metadata(checkpoint, header.metadata);
    by_file[f] = std::move(header.tensors);
    tensors += by_file[f].size();
    for (StoredTensor& tensor : by_file[f]) {
      tensor.pieces.front().file = checkpoint.files.size();
      if (names.size() == 1) continue;
      if (const auto [other, is_new] = file_of.emplace(tensor.name, f); !is_new) {
        throw Error(fmt::format("two files in {} hold the tensor {}", checkpoint.folder.string(), tensor.name),
                    {.cause = fmt::format("it is in {} and in {}", names[other->second], names[f]),
                     .works = "move one away, or give the file to read as the model"});
      }
    }
    checkpoint.files.push_back({names[f], header.files.front().size_bytes});
  });
  checkpoint.tensors.reserve(checkpoint.tensors.size() + tensors);
  for (std::vector<StoredTensor>& of_file : by_file) std::ranges::move(of_file, std::back_inserter(checkpoint.tensors));
}

void add_indexed_files(Checkpoint& checkpoint, const Location& index_path) {
  const Data index = read_json_file(index_path);
  std::set<std::string> names;
  for (const auto& entry : index.at("weight_map").as_table()) names.insert(entry.second.as_text());
  add_files(checkpoint, {names.begin(), names.end()}, index_path);
  std::unordered_set<std::string_view> held(checkpoint.tensors.size());
  for (const StoredTensor& tensor : checkpoint.tensors) held.insert(tensor.name);
  for (const auto& [tensor, file] : index["weight_map"].as_table()) {
    if (held.contains(tensor)) continue;
    throw Error(fmt::format("the tensor {} is missing", tensor),
                {.where = index_path.string(),
                 .cause = fmt::format("the index puts it in {}, but no file holds it", file.as_text())});
  }
}

std::vector<Data> header_metadata(const Checkpoint& output) {
  Data metadata{{"format", "pt"}};
  for (const auto& [key, value] : output.metadata.as_table()) metadata.set(key, value);
  std::vector<Data> for_each_file(output.files.size(), metadata);
  return for_each_file;
}

std::string index_text(const Checkpoint& output) {
  std::vector<std::string> names;
  for (const StoredFile& file : output.files) names.push_back(fs::path(file.name).filename());
  Data::Table weight_map;
  weight_map.reserve(output.tensors.size());
  std::int64_t total_bytes = 0;
  for (const StoredTensor& tensor : output.tensors) {
    weight_map.emplace_back(tensor.name, names[tensor.pieces.front().file]);
    total_bytes += bytes_of(tensor.dtype, count(tensor.shape));
  }
  Data index{{"metadata", {{"total_size", total_bytes}}}};
  index.set("weight_map", std::move(weight_map));
  return index.json(2) + "\n";
}

class HuggingFace final : public Format {
 public:
  int recognise(const Location& path) const override {
    if (!is_directory(path)) return ends_in(path, ".safetensors") || ends_in(path, ".json") ? 1 : 0;
    const auto is_own = [](const Location& file) {
      // macOS leaves a ._ file beside each one that it copies.
      return !file.filename().native().starts_with('.') &&
             (ends_in(file, ".safetensors") || is_safetensors_index(file));
    };
    return exists(path / config_name) || std::ranges::any_of(list_folder(path), is_own) ? 1 : 0;
  }

  Checkpoint read(const Location& path) const override {
    Checkpoint checkpoint;
    const bool is_folder = is_directory(path);
    checkpoint.folder = is_folder ? path : absolute(path).parent_path();
    std::vector<std::string> unindexed;
    for (const std::string& name : is_folder ? model_files_in(path) : std::vector{path.filename().string()}) {
      if (is_safetensors_index(name)) {
        add_indexed_files(checkpoint, is_folder ? path / name : path);
      } else if (!ends_in(name, ".json")) {
        unindexed.push_back(name);
      } else if (name == config_name && is_regular_file(path)) {
        checkpoint.side_files.push_back({name, file_size(path)});
      }
    }
    add_files(checkpoint, unindexed);
    return checkpoint;
  }

  void arrange(const Plan& plan, const Data& options, Checkpoint& output) const override {
    if (plan.mesh.stored().ranks() > 1) {
      throw Error(fmt::format("a Hugging Face folder holds whole tensors, so it cannot be laid out as {}",
                              to_string(plan.mesh)),
                  {.works = "--format native, or no layout"});
    }
    const std::int64_t limit =
        options.has("max_file_size") ? parse_bytes(options["max_file_size"]) : usual_file_bytes(plan);
    const LibraryFiles names = library_files_for(plan, output);
    std::int64_t used = 0;
    std::map<Shape, CopyOnWrite<Region>> regions;
    output.tensors.reserve(plan.tensors.size());
    for (const PlannedTensor& tensor : plan.tensors) {
      const std::int64_t size = bytes_of(tensor.dtype, count(tensor.shape));
      if (output.files.empty() || (!names.is_one_file && used > 0 && size > limit - used)) {
        output.files.emplace_back();
        used = 0;
      }
      used += size;
      const auto [region, is_new] = regions.try_emplace(tensor.shape);
      if (is_new) region->second = whole(tensor.shape);
      output.tensors.push_back({tensor.name, tensor.dtype, tensor.shape, {{region->second, output.files.size() - 1}}});
    }
    const std::size_t files = output.files.size();
    for (std::size_t f = 0; f < files; ++f) output.files[f].name = names.file(f + 1, files);
    arrange_safetensors(output, header_metadata(output));
  }

  void describe(const Plan& /*plan*/, const Checkpoint& output, const Emit& emit) const override {
    describe_safetensors(output, header_metadata(output), emit);
    const std::string& first = output.files.front().name;
    const std::string numbering = LibraryFiles{.stem = "", .is_indexed = true}.file(1, output.files.size());
    if (!first.ends_with(numbering)) return;
    emit(LibraryFiles{first.substr(0, first.size() - numbering.size())}.index(), 0, index_text(output));
  }
};

}  // namespace

void add_format(Registry& registry) { registry.add<HuggingFace>(format_name); }

}  // namespace shardwright::huggingface
