// A Hugging Face folder, one safetensors file, or a config.json alone.
#include <fmt/format.h>

#include <map>
#include <set>
#include <shardwright/error.hpp>

#include "base/file.hpp"
#include "base/parse.hpp"
#include "base/text.hpp"
#include "formats/builtin.hpp"
#include "formats/hub_cache.hpp"
#include "formats/safetensors.hpp"
#include "formats/side_files.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

constexpr const char* single_name = "model.safetensors";
constexpr const char* index_name = "model.safetensors.index.json";

/// A file takes one write at a time, so all but small models are spread over several.
std::int64_t usual_file_bytes(const Plan& plan) {
  std::int64_t eighth = 0;
  for (const PlannedTensor& tensor : plan.tensors) eighth += bytes_of(tensor.dtype, count(tensor.shape)) / 8;
  return std::clamp<std::int64_t>(eighth, 1'000'000'000, 5'000'000'000);
}

/// PEFT looks for an adapter under a name of its own, and in one file.
bool is_adapter(const Plan& plan) {
  return std::ranges::all_of(
             plan.tensors, [](const PlannedTensor& tensor) { return tensor.name.starts_with("base_model.model."); }) &&
         std::ranges::any_of(
             plan.tensors,
             [](const PlannedTensor& tensor) { return tensor.name.find(".lora_") != std::string::npos; }) &&
         std::ranges::none_of(plan.tensors, [](const PlannedTensor& tensor) {
           return tensor.name.find(".default.") != std::string::npos;
         });
}

std::string numbered_name(std::size_t number, std::size_t files) {
  return fmt::format("model-{:05}-of-{:05}.safetensors", number, files);
}

bool ends_in(const fs::path& path, std::string_view ending) { return lower(path.native()).ends_with(ending); }

std::vector<std::string> names_ending(const fs::path& folder, std::string_view ending) {
  std::vector<std::string> names;
  for (const fs::path& path : list_folder(folder)) {
    // macOS leaves a ._ file beside each one that it copies.
    if (ends_in(path, ending) && !path.filename().native().starts_with('.')) names.push_back(path.filename());
  }
  return names;
}

/// Without an index, only the files' own numbering can show that one is missing.
std::vector<std::string> files_without_index(const fs::path& folder) {
  std::vector<std::string> names = names_ending(folder, ".safetensors");
  for (const std::string& name : names) {
    const std::vector<std::string> words = split(fs::path(name).stem().native(), '-');
    if (words.size() != 4 || !is_digits(words[3]) || words[3].size() != 5) continue;
    const std::size_t files = std::stoul(words[3]);
    std::vector<std::string> all;
    for (std::size_t number = 1; number <= files; ++number) all.push_back(numbered_name(number, files));
    if (contains(all, name)) return all;
  }
  return names;
}

void add_file(Checkpoint& checkpoint, const std::string& name, std::map<std::string, std::string>& file_of) {
  const fs::path path = checkpoint.folder / name;
  if (!fs::exists(path)) {
    const std::string download = download_command_for(checkpoint.folder);
    throw Error(fmt::format("{} is missing", path.string()),
                {.cause = fs::is_symlink(path) ? "it is a link to a file that does not exist"
                                               : "it is one of the model's files of weights",
                 .works = download.empty() ? "download or copy it again" : download});
  }
  safetensors::Header header = safetensors::read_header(path);
  if (header.metadata.has("DCP_SHARDING_INFO")) {
    throw Error(fmt::format("{} holds one rank's shards, not whole tensors", path.string()),
                {.works = fmt::format("the whole folder that it was written in, with its {}", manifest_name)});
  }
  for (const auto& [key, value] : header.metadata.as_table()) {
    if (key != "format") checkpoint.metadata.set(key, value);
  }
  if (std::ssize(checkpoint.metadata.as_table()) >= safetensors::max_metadata_keys)
    throw Error(fmt::format("{} has {} keys of metadata or more", checkpoint.folder.string(),
                            with_commas(safetensors::max_metadata_keys)));
  for (safetensors::Entry& entry : header.entries) {
    if (const auto [other, is_new] = file_of.emplace(entry.name, name); !is_new) {
      throw Error(fmt::format("two files in {} hold the tensor {}", checkpoint.folder.string(), entry.name),
                  {.cause = fmt::format("it is in {} and in {}", other->second, name),
                   .works = "move one away, or give the file to read as the model"});
    }
    Piece piece{whole(entry.shape), checkpoint.files.size(), entry.offset_bytes};
    checkpoint.tensors.push_back({std::move(entry.name), entry.dtype, std::move(entry.shape), {std::move(piece)}});
  }
  checkpoint.files.push_back({name, header.file_bytes});
}

void add_indexed_files(Checkpoint& checkpoint, const fs::path& index_path) {
  const Data index = read_json_file(index_path);
  std::set<std::string> names;
  for (const auto& entry : index.at("weight_map").as_table()) names.insert(entry.second.as_text());
  std::map<std::string, std::string> file_of;
  for (const std::string& name : names) {
    require_inside_folder(name, index_path);
    add_file(checkpoint, name, file_of);
  }
  for (const auto& [tensor, file] : index["weight_map"].as_table()) {
    if (file_of.contains(tensor)) continue;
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

class HuggingFace final : public Format {
 public:
  int recognise(const fs::path& path) const override {
    if (!fs::is_directory(path)) return ends_in(path, ".safetensors") || ends_in(path, ".json") ? 1 : 0;
    return fs::exists(path / config_name) || fs::exists(path / index_name) ||
                   !names_ending(path, ".safetensors").empty()
               ? 1
               : 0;
  }

  Checkpoint read(const fs::path& path) const override {
    Checkpoint checkpoint;
    checkpoint.folder = fs::is_directory(path) ? path : fs::absolute(path).parent_path();
    const fs::path& folder = checkpoint.folder;
    std::map<std::string, std::string> file_of;
    if (ends_in(path, ".safetensors.index.json")) {
      add_indexed_files(checkpoint, path);
    } else if (!fs::is_directory(path)) {
      return read_lone_file(std::move(checkpoint), path);
    } else if (fs::exists(fs::symlink_status(folder / single_name))) {
      // As in transformers, this wins over an index.
      add_file(checkpoint, single_name, file_of);
    } else if (const auto indexes = names_ending(folder, ".safetensors.index.json");
               indexes.size() == 1 || contains(indexes, index_name)) {
      add_indexed_files(checkpoint, folder / (indexes.size() == 1 ? indexes.front() : index_name));
    } else {
      for (const std::string& name : files_without_index(folder)) add_file(checkpoint, name, file_of);
    }
    find_side_files(checkpoint);
    return checkpoint;
  }

  void arrange(const Plan& plan, const Data& options, Checkpoint& output) const override {
    if (plan.mesh.stored().ranks() > 1) {
      throw Error(fmt::format("a Hugging Face folder holds whole tensors, so it cannot be laid out as {}",
                              to_string(plan.mesh)),
                  {.works = fmt::format("--format {}, or no layout", native_format)});
    }
    const std::int64_t limit =
        options.has("max_file_size") ? parse_bytes(options["max_file_size"]) : usual_file_bytes(plan);
    const bool is_one_file = is_adapter(plan);
    std::int64_t used = 0;
    for (const PlannedTensor& tensor : plan.tensors) {
      const std::int64_t size = bytes_of(tensor.dtype, count(tensor.shape));
      if (output.files.empty() || (!is_one_file && used > 0 && size > limit - used)) {
        output.files.emplace_back();
        used = 0;
      }
      used += size;
      output.tensors.push_back(
          {tensor.name, tensor.dtype, tensor.shape, {{whole(tensor.shape), output.files.size() - 1}}});
    }
    const std::size_t files = output.files.size();
    for (std::size_t f = 0; f < files; ++f)
      output.files[f].name = files == 1 ? single_name : numbered_name(f + 1, files);
    if (is_one_file) output.files.front().name = "adapter_model.safetensors";
    arrange_safetensors(output, header_metadata(output));
  }

  void describe(const Plan& /*plan*/, const Checkpoint& output, const Emit& emit) const override {
    describe_safetensors(output, header_metadata(output), emit);
    if (output.files.size() == 1) return;
    Data::Table weight_map;
    std::int64_t total_bytes = 0;
    for (const StoredTensor& tensor : output.tensors) {
      weight_map.emplace_back(tensor.name, output.files[tensor.pieces.front().file].name);
      total_bytes += bytes_of(tensor.dtype, count(tensor.shape));
    }
    emit(index_name, 0,
         Data{{"metadata", {{"total_size", total_bytes}}}, {"weight_map", std::move(weight_map)}}.json(2) + "\n");
  }

 private:
  /// Its neighbours may be anything, so only the usual name brings them along.
  static Checkpoint read_lone_file(Checkpoint checkpoint, const fs::path& path) {
    std::map<std::string, std::string> file_of;
    if (!ends_in(path, ".json")) add_file(checkpoint, path.filename(), file_of);
    if (ends_in(path, ".json") && path.filename() != config_name) return checkpoint;
    const fs::path config = checkpoint.folder / config_name;
    if (!fs::is_regular_file(config)) return checkpoint;
    if (path.filename() == single_name) {
      find_side_files(checkpoint);
    } else {
      checkpoint.side_files.push_back({std::string(config_name), static_cast<std::int64_t>(fs::file_size(config))});
    }
    return checkpoint;
  }
};

}  // namespace

void register_huggingface_format(Registry& registry) { registry.add<HuggingFace>(huggingface_format); }

}  // namespace shardwright
