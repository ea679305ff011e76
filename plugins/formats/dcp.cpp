// torch's distributed checkpoint, in its classic form and as sharded safetensors.
#include <algorithm>
#include <shardwright/files.hpp>
#include <shardwright/plugin.hpp>
#include <shardwright/safetensors.hpp>

#include "support/distcp.hpp"

namespace {
using namespace shardwright;

class Classic final : public Format {
 public:
  int recognise(const Location& path) const override {
    if (path.filename() == distcp::metadata_name) return 2;
    if (!distcp::has_metadata(path) && numbered_files(path, "__#_#.distcp").empty()) return 0;
    // A trainer that builds on DCP adds this, and its own format knows more.
    return exists(path / "metadata.json") ? 1 : 2;
  }

  Checkpoint read(const Location& path) const override {
    Gatherer gatherer(is_directory(path) ? path : absolute(path).parent_path());
    distcp::read(gatherer, [](const std::string&, StatePath recorded) { return recorded; });
    return gatherer.finish();
  }

  void arrange(const Plan& plan, const Data& /*options*/, Checkpoint& output) const override {
    distcp::arrange(plan, "", output);
  }

  /// A state dict has a tied tensor under each of its names, and torch wants to find them all.
  void describe(const Plan& plan, const Checkpoint& output, const Emit& emit) const override {
    distcp::describe(output, "", {.aliases = plan.ties}, emit);
  }

  bool holds_training_state() const override { return true; }
};

constexpr const char* sharding_key = "DCP_SHARDING_INFO";
/// Ours, since nothing else would show that the last file is missing.
constexpr const char* last_file_key = "last_file";
constexpr std::string_view shard_pattern = "shard-#-model-#-of-#.safetensors";

std::string shard_name(std::int64_t rank, std::int64_t part, std::int64_t parts) {
  return "shard-" + padded(rank + 1, 5) + "-model-" + padded(part + 1, 5) + "-of-" + padded(parts, 5) + ".safetensors";
}

std::vector<Location> safetensors_in(const Location& folder) {
  std::vector<Location> files = is_directory(folder) ? list_folder(folder) : std::vector<Location>();
  std::erase_if(files, [](const Location& file) {
    return file.extension() != ".safetensors" || file.filename().native().starts_with('.');
  });
  return files;
}

/// Other weights may lie beside the shards.
std::vector<Location> shards_in(const Location& folder) {
  std::vector<Location> files = safetensors_in(folder);
  if (numbered_files(folder, shard_pattern).empty()) return files;
  std::vector<Location> shards;
  side_by_side(folder, files.size(), [&](std::size_t f, const AwaitTurn& await_turn) {
    const bool is_shard = numbers_in(files[f].filename().native(), shard_pattern) ||
                          read_safetensors(files[f], await_turn).metadata.has(sharding_key);
    await_turn();
    if (is_shard) shards.push_back(files[f]);
  });
  return shards;
}

/// torch gives each rank a chunk of the same size, and the last what is left. So a short chunk ends its tensor, and
/// shows how many ranks there were unless one more would have had chunks of that size too.
bool shows_last_rank(const StoredTensor& tensor, std::size_t last_file) {
  const auto last = std::ranges::find(tensor.pieces, last_file, &Piece::file);
  if (last == tensor.pieces.end() || count(last->region) == 0) return false;
  const Shape sizes = shape_of(last->region);
  const Shape first = shape_of(tensor.pieces.front().region);
  for (std::size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] >= first[d] || last->region[d].back().end != tensor.shape[d]) continue;
    const std::int64_t ranks = (tensor.shape[d] - 1) / first[d] + 1;
    if ((tensor.shape[d] - 1) / (ranks + 1) + 1 < first[d]) return true;
  }
  return false;
}

/// torch's reader takes any names, so the first header has to tell.
bool holds_shards(const Location& folder) {
  const std::vector<Location> files = safetensors_in(folder);
  if (files.empty() || exists(folder / "model.safetensors") || exists(folder / "model.safetensors.index.json"))
    return false;
  if (!numbered_files(folder, shard_pattern).empty()) return true;
  try {
    const Data metadata = read_safetensors(files.front()).metadata;
    return metadata.has(sharding_key) && !metadata.has("shardwright");
  } catch (const Error&) {
    return false;
  }
}

class ShardedSafetensors final : public Format {
 public:
  int recognise(const Location& path) const override {
    return !exists(path / "shardwright.json") && holds_shards(path) ? 2 : 0;
  }

  Checkpoint read(const Location& folder) const override {
    Gatherer gatherer(folder);
    std::map<std::string, StoredTensor> tensors;
    std::set<std::int64_t> ranks;
    Shape last{0, 1, 1};
    bool names_last_file = false;
    // Each rank may write several parts. By part, the last file that is here.
    std::map<std::int64_t, std::size_t> last_files;
    const std::vector<Location> paths = shards_in(folder);
    side_by_side(folder, paths.size(), [&](std::size_t number, const AwaitTurn& await_turn) {
      const Location& path = paths[number];
      const Checkpoint shard = read_safetensors(path, await_turn);
      await_turn();
      const auto numbers = numbers_in(path.filename().native(), shard_pattern);
      const std::size_t file =
          gatherer.add_file(path.filename(), numbers ? std::optional(numbers->front() - 1) : std::nullopt).value_or(0);
      gatherer.add_crcs(file, {});
      gatherer.checkpoint().files[file].job = shard.files.front().job;
      torch::reading(path, [&] { add_pieces(shard, file, gatherer.regions(), tensors); });
      last_files[numbers ? (*numbers)[1] : 1] = file;
      names_last_file = names_last_file || shard.metadata.has(last_file_key);
      if (!numbers) return;
      ranks.insert(numbers->front() - 1);
      last = std::max({last, *numbers, numbers_in(shard.metadata.text(last_file_key), shard_pattern).value_or(last)});
    });
    for (std::int64_t rank = 0; rank < last[0]; ++rank) {
      // A rank that holds only replicas may write no file, so its absence matters only if it leaves a gap.
      if (!ranks.contains(rank) && (rank + 1 == last[0] || std::ranges::any_of(tensors, falls_short)))
        gatherer.add_file(shard_name(rank, 0, last[2]), rank);
    }
    for (auto& entry : tensors) gatherer.checkpoint().tensors.push_back(std::move(entry.second));
    if (names_last_file) {
      require_last_file(shard_name(last[0] - 1, last[1] - 1, last[2]), last[0] - 1, ranks, gatherer);
    } else if (std::ssize(last_files) < last[2] || !ends_every_part(gatherer.checkpoint(), last_files)) {
      gatherer.provenance().doubt = "no file says how large a tensor is, or how many ranks there were";
    }
    return gatherer.finish();
  }

  /// A file has one box of a tensor at most, so a rank with a strided shard takes several files.
  void arrange(const Plan& plan, const Data& /*options*/, Checkpoint& output) const override {
    std::vector<std::vector<std::size_t>> files(static_cast<std::size_t>(plan.mesh.ranks()));
    const auto file_for = [&](std::size_t rank, std::size_t part) {
      while (files[rank].size() <= part) {
        files[rank].push_back(output.files.size());
        output.files.push_back({"", 0, rank});
      }
      return files[rank][part];
    };
    for (std::size_t rank = 0; rank < files.size(); ++rank) file_for(rank, 0);
    distcp::add_disjoint_boxes(plan, output);
    for (StoredTensor& tensor : output.tensors) {
      std::map<std::size_t, std::size_t> used;
      for (Piece& piece : tensor.pieces) piece.file = file_for(piece.file, used[piece.file]++);
    }
    const std::size_t parts = std::ranges::max_element(files, {}, &std::vector<std::size_t>::size)->size();
    for (std::size_t rank = 0; rank < files.size(); ++rank) {
      for (std::size_t part = 0; part < files[rank].size(); ++part)
        output.files[files[rank][part]].name = shard_name(std::int64_t(rank), std::int64_t(part), std::int64_t(parts));
    }
    arrange_safetensors(output, metadata_of(output));
  }

  void describe(const Plan& /*plan*/, const Checkpoint& output, const Emit& emit) const override {
    describe_safetensors(output, metadata_of(output), emit);
  }

 private:
  /// A rank's further parts hold the rest of its strided shards.
  static void require_last_file(const std::string& name, std::int64_t rank, const std::set<std::int64_t>& ranks,
                                Gatherer& gatherer) {
    if (ranks.contains(rank) && !exists(gatherer.checkpoint().folder / name)) gatherer.add_file(name, rank);
  }

  static bool ends_every_part(const Checkpoint& checkpoint, const std::map<std::int64_t, std::size_t>& last_files) {
    return std::ranges::all_of(last_files, [&](const auto& part) {
      return std::ranges::any_of(checkpoint.tensors,
                                 [&](const StoredTensor& tensor) { return shows_last_rank(tensor, part.second); });
    });
  }

  static bool falls_short(const std::pair<const std::string, StoredTensor>& entry) {
    std::set<Region> regions;
    std::int64_t room = count(entry.second.shape);
    for (const Piece& piece : entry.second.pieces) {
      if (room > 0 && regions.insert(piece.region).second) room -= count(piece.region);
    }
    return room > 0;
  }

  /// No file has a tensor's shape: it is as far as its pieces reach.
  static void add_pieces(const Checkpoint& shard, std::size_t file, SharedRegions& regions,
                         std::map<std::string, StoredTensor>& tensors) {
    if (!shard.metadata.has(sharding_key))
      throw Error(std::string("it has no ") + sharding_key + ", as its neighbours do");
    const Data info = parse_json(shard.metadata.text(sharding_key), sharding_key);
    std::map<std::string_view, const Data*> places;
    for (const auto& [name, place] : info.as_table()) places[name] = &place;
    for (const StoredTensor& local : shard.tensors) {
      if (!places.contains(local.name)) throw Error(std::string(sharding_key) + " does not place " + local.name);
      const Shape offsets = places[local.name]->at("saved_offsets").as_ints();
      StoredTensor& tensor =
          tensors.try_emplace(local.name, StoredTensor{local.name, local.dtype, Shape(local.shape.size())})
              .first->second;
      if (tensor.dtype != local.dtype || tensor.shape.size() != local.shape.size() ||
          offsets.size() != local.shape.size())
        throw Error(local.name + " has another dtype or other dims than its offsets or its other pieces");
      const Region region = box(offsets, local.shape);
      for (std::size_t d = 0; d < offsets.size(); ++d) {
        if (local.shape[d] > 0) tensor.shape[d] = std::max(tensor.shape[d], offsets[d] + local.shape[d]);
      }
      bytes_of(tensor.dtype, count(tensor.shape));  // Throws if the sizes overflow.
      tensor.pieces.push_back({regions.of(region), file, local.pieces.front().offset_bytes});
    }
  }

  static std::vector<Data> metadata_of(const Checkpoint& output) {
    // Data for each box would take several times the memory of its text.
    std::vector<std::string> boxes(output.files.size(), "{");
    std::map<const Region*, std::string> texts;
    for (const StoredTensor& tensor : output.tensors) {
      const std::string name = Data(tensor.name).json() + ":";
      for (const Piece& piece : tensor.pieces) {
        std::string& text = texts[&*piece.region];
        if (text.empty()) text = Data{{"saved_offsets", distcp::offsets_of(piece.region)}}.json();
        boxes[piece.file].append(boxes[piece.file].size() > 1 ? "," : "").append(name).append(text);
      }
    }
    const std::string last = std::ranges::max_element(output.files, {}, &StoredFile::name)->name;
    std::vector<Data> metadata;
    for (std::string& table : boxes) {
      metadata.push_back(
          {{"format", "pt"}, {"DCP_VERSION", "1.0"}, {sharding_key, std::move(table) + "}"}, {last_file_key, last}});
    }
    return metadata;
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("dcp", registry) {
  registry.add<Classic>("dcp");
  registry.add<ShardedSafetensors>("dcp-safetensors");
}
