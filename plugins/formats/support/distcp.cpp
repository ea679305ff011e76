#include "distcp.hpp"

#include <algorithm>
#include <shardwright/files.hpp>
#include <utility>

#include "job_label.hpp"

namespace shardwright::distcp {
namespace {

using opcodes::Code;
using pickle::Value;

constexpr std::string_view own_metadata_pattern = "__#.metadata";
constexpr std::size_t max_chunks_compared = 4096;
constexpr std::int64_t search_bytes = 1 << 20;

class Reader {
 public:
  Reader(Gatherer& gatherer, const Select& select) : gatherer_(gatherer), select_(select) {}

  void read(const std::string& metadata_file) {
    const std::size_t file = gatherer_.add_file(metadata_file).value();
    path_ = gatherer_.path_of(file);
    const pickle::Document document(path_, {0, gatherer_.checkpoint().files[file].size_bytes});
    const Value& metadata = document.root();

    places_.clear();
    for (const auto& [index, place] : metadata["storage_data"].entries()) {
      const Value& offset = (*index)["offset"];
      places_[{index->at("fqn").as_text(), offset.is_none() ? Shape{} : offset.as_sizes()}] = place;
    }
    std::map<std::string_view, const Value*> paths;
    if (metadata["planner_data"].is_mapping()) {
      for (const auto& [name, path] : metadata["planner_data"].entries()) paths[name->text] = path;
    }
    for (const auto& [key, item] : metadata.at("state_dict_metadata").entries()) {
      const std::string name = key->as_text();
      const Data recorded = paths.contains(name) ? pickle::to_data(*paths[name]) : Data();
      const bool is_nested = recorded.is_list() && dotted(recorded.as_list()) == name;
      const auto path = select_(name, is_nested ? recorded.as_list() : StatePath(1, name));
      if (!path) continue;
      try {
        item->name() == "BytesStorageMetadata" ? add_bytes(name, *path) : add_tensor(name, *path, *item);
      } catch (const Error& problem) {
        gatherer_.add_problem(*path, problem.what());
      }
    }
  }

 private:
  struct Place {
    std::size_t file;
    Range bytes;
  };

  /// Nothing if its file is absent.
  std::optional<Place> locate(const std::string& name, const Shape& offsets) {
    const auto found = places_.find({name, offsets});
    if (found == places_.end()) throw Error(path_.string() + " gives no file for its chunk at " + Data(offsets).json());
    const Value& place = *found->second;
    const std::string file = place.at("relative_path").as_text();
    if (!place["transform_descriptors"].items.empty())
      throw Error(file + " is compressed or otherwise transformed", {.works = "save it without extensions"});
    if (!files_.contains(file)) {
      require_inside_folder(file, path_);
      const auto numbers = numbers_in(file, "__#_#.distcp");
      files_[file] = gatherer_.add_file(file, numbers ? std::optional(numbers->front()) : std::nullopt);
      if (files_[file]) read_job(*files_[file]);
    }
    if (!files_[file]) return std::nullopt;
    const std::int64_t offset = place.at("offset").as_int();
    const std::int64_t length = place.at("length").as_int();
    if (offset < 0 || length < 0 || length > gatherer_.checkpoint().files[*files_[file]].size_bytes - offset)
      throw Error(gatherer_.path_of(*files_[file]).string() +
                  " is cut off (truncated): it ends before this chunk does");
    return Place{*files_[file], {offset, offset + length}};
  }

  void read_job(std::size_t number) {
    StoredFile& file = gatherer_.checkpoint().files[number];
    if (file.size_bytes >= job_label_bytes)
      file.job = job_in_label(read_bytes(gatherer_.path_of(number), 0, job_label_bytes));
  }

  void add_bytes(const std::string& name, const StatePath& path) {
    const auto place = locate(name, {});
    if (!place) return;
    const Shape shape{place->bytes.size()};
    gatherer_.tensor(path, DType::u8, shape).pieces.push_back({whole(shape), place->file, place->bytes.begin});
    gatherer_.checkpoint().entries[dotted(path)] = {path, true};
    gatherer_.add_crcs(place->file, zip::records_in(gatherer_.path_of(place->file), place->bytes));
  }

  void add_tensor(const std::string& name, const StatePath& path, const Value& item) {
    const Value& properties = item.at("properties");
    const bool is_tuple = properties.state != nullptr && properties.state->kind == Value::Kind::tuple;
    StoredTensor& tensor =
        gatherer_.tensor(path, torch::dtype_from(is_tuple ? properties.state->item(0) : properties.at("dtype")),
                         item.at("size").as_sizes());
    const std::size_t earlier = tensor.pieces.size();
    for (const Value* chunk : item.at("chunks").items) {
      const Shape offsets = chunk->at("offsets").as_sizes();
      const Shape sizes = chunk->at("sizes").as_sizes();
      if (count(sizes) == 0) continue;
      const auto place = locate(name, offsets);
      if (!place) continue;
      const Location file = gatherer_.path_of(place->file);
      tensor.pieces.push_back(torch::reading(file, [&] {
        const Region region = box(offsets, sizes);
        if (sizes.size() != tensor.shape.size() || intersect(region, whole(tensor.shape)) != region)
          throw Error("its chunk at " + Data(offsets).json() + " reaches outside the tensor");
        const torch::Archive archive(file, place->bytes);
        const torch::Tensor stored = archive.tensor(archive.root());
        if (stored.dtype != tensor.dtype || stored.shape != sizes)
          throw Error("its chunk at " + Data(offsets).json() + " is not of the dtype and shape recorded for it");
        gatherer_.add_crcs(place->file, {stored.storage});
        return stored.piece(region, place->file);
      }));
    }
    refuse_overlaps(tensor, earlier);
  }

  /// Chunks that overlap without exceeding the tensor also leave a gap, which the host reports.
  void refuse_overlaps(const StoredTensor& tensor, std::size_t first) const {
    const std::vector<Piece>& pieces = tensor.pieces;
    std::int64_t room = count(tensor.shape);
    for (std::size_t p = first; p < pieces.size() && room >= 0; ++p) room -= count(pieces[p].region);
    if (room >= 0 && pieces.size() > 16) return;
    for (std::size_t a = first; a < std::min(pieces.size(), first + max_chunks_compared); ++a) {
      for (std::size_t b = first; b < a; ++b) {
        if (count(intersect(pieces[a].region, pieces[b].region)) == 0) continue;
        throw Error("its chunks in " + gatherer_.path_of(pieces[b].file).string() + " and " +
                    gatherer_.path_of(pieces[a].file).string() + " overlap");
      }
    }
  }

  Gatherer& gatherer_;
  const Select& select_;
  Location path_;
  std::map<std::pair<std::string, Shape>, const Value*> places_;
  std::map<std::string, std::optional<std::size_t>> files_;
};

std::vector<Region> boxes_of(const Region& region) {
  std::vector<Region> boxes(1);
  for (const Ranges& ranges : region) {
    std::vector<Region> longer;
    for (const Region& start : boxes) {
      for (const Range& range : ranges) longer.emplace_back(start).push_back({range});
    }
    boxes = std::move(longer);
  }
  return boxes;
}

/// What is left of boxes without another, as boxes.
std::vector<Region> without(const std::vector<Region>& boxes, const Region& taken) {
  std::vector<Region> left;
  for (Region rest : boxes) {
    const Region common = intersect(rest, taken);
    if (count(common) == 0) left.push_back(rest);
    for (std::size_t d = 0; d < rest.size() && count(common) > 0; ++d) {
      for (const Range side : {Range{rest[d][0].begin, common[d][0].begin}, Range{common[d][0].end, rest[d][0].end}}) {
        if (side.size() > 0) left.emplace_back(rest)[d] = {side};
      }
      rest[d] = common[d];
    }
  }
  return left;
}

bool is_opaque(const Checkpoint& output, const std::string& name) {
  return output.entries.contains(name) && output.entries.at(name).is_opaque;
}

/// Puts a piece's archive at `end` of its file, and moves that on.
void place_chunk(const Checkpoint& output, const StoredTensor& tensor, Piece& piece, std::int64_t& end,
                 const Format::Emit* emit) {
  if (is_opaque(output, tensor.name)) {
    piece.offset_bytes = std::exchange(end, end + count(piece.region));
    return;
  }
  torch::ArchiveLayout layout(end);
  end = layout.finish(layout.add(tensor.dtype, piece));
  if (emit != nullptr) layout.emit(output.files[piece.file].name, *emit);
}

/// The three tables of a .metadata file.
class Metadata {
 public:
  struct Chunk {
    Region region;
    std::string file;
    Range bytes;
  };

  void add_tensor(const StatePath& path, const StoredTensor& tensor, const std::vector<Chunk>& chunks) {
    using namespace opcodes;
    const std::string name = dotted(path);
    Code listed;
    for (const Chunk& chunk : chunks) {
      const Code offsets = size(offsets_of(chunk.region));
      listed +=
          object("ChunkStorageMetadata", text("offsets") + offsets + text("sizes") + size(shape_of(chunk.region)));
      add_place(name, text("offset") + offsets + text("index") + integer(&chunk - chunks.data()), chunk);
    }
    const Code properties =
        instance(type("TensorProperties"),
                 tuple(torch::dtype_code(tensor.dtype) +
                       call(global("torch.serialization", "_get_layout"), text("torch.strided")) + of(Data(false)) +
                       call(type("_MEM_FORMAT_ENCODING"), integer(0)) + of(Data(false))));
    add_item(path, object("TensorStorageMetadata", text("properties") + properties + text("size") + size(tensor.shape) +
                                                       text("chunks") + list(listed)));
  }

  void add_bytes(const StatePath& path, const Chunk& chunk) {
    add_place(dotted(path), opcodes::text("index") + opcodes::of(Data()), chunk);
    add_item(path, opcodes::instance(type("BytesStorageMetadata"), ""));
  }

  std::string bytes() const {
    using namespace opcodes;
    return document(object("Metadata", text("state_dict_metadata") + dict(items_) + text("planner_data") +
                                           dict(paths_) + text("storage_data") + dict(places_) + text("storage_meta") +
                                           of(Data()) + text("version") + text("1.0.0")));
  }

 private:
  static Code type(std::string_view name) { return opcodes::global("torch.distributed.checkpoint.metadata", name); }
  static Code object(std::string_view name, const Code& fields) {
    return opcodes::instance(type(name), opcodes::dict(fields));
  }
  static Code size(const Shape& shape) {
    return opcodes::call(opcodes::global("torch", "Size"), opcodes::sizes(shape));
  }

  void add_item(const StatePath& path, const Code& item) {
    Code keys;
    for (const Data& key : path) keys += opcodes::of(key);
    items_ += opcodes::text(dotted(path)) + item;
    paths_ += opcodes::text(dotted(path)) + opcodes::tuple(keys);
  }

  void add_place(const std::string& name, const Code& index, const Chunk& chunk) {
    using namespace opcodes;
    places_ +=
        object("MetadataIndex", text("fqn") + text(name) + index) +
        instance(
            global("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
            of(Data{{"relative_path", chunk.file}, {"offset", chunk.bytes.begin}, {"length", chunk.bytes.size()}}));
  }

  Code items_;
  Code paths_;
  Code places_;
};

}  // namespace

bool has_metadata(const Location& folder) {
  return is_regular_file(folder / metadata_name) || !numbered_files(folder, own_metadata_pattern).empty();
}

bool mentions(const Location& folder, std::string_view text) {
  const Location path = folder / metadata_name;
  if (!is_regular_file(path)) return false;
  const auto size = file_size(path);
  for (std::int64_t at = 0; at < size; at += search_bytes) {
    if (read_bytes(path, at, std::min(size - at, search_bytes + std::ssize(text))).find(text) != std::string::npos)
      return true;
  }
  return false;
}

void read(Gatherer& gatherer, const Select& select) {
  const Location folder = gatherer.checkpoint().folder;
  if (!has_metadata(folder)) {
    throw Error((folder / metadata_name).string() + " is missing",
                {.cause = "the save did not finish, or a copy left this hidden file behind",
                 .works = "an earlier step, or a copy of the folder itself rather than of *"});
  }
  auto files = numbered_files(folder, own_metadata_pattern);
  if (is_regular_file(folder / metadata_name)) files.assign(1, {metadata_name, {}});
  Reader reader(gatherer, select);
  for (const auto& file : files) torch::reading(folder / file.first, [&] { reader.read(file.first); });
  // A tensor that is cut has its whole size recorded, and so shows a missing rank.
  const auto is_cut = [](const StoredTensor& tensor) {
    return !tensor.pieces.empty() && tensor.pieces.front().region != whole(tensor.shape);
  };
  if (files.front().first != metadata_name && std::ranges::none_of(gatherer.checkpoint().tensors, is_cut))
    gatherer.provenance().doubt = "each rank saved metadata of its own, and none says how many ranks there were";
}

std::vector<Piece> disjoint_boxes(const Plan& plan, const PlannedTensor& tensor) {
  if (count(tensor.shape) == 0) return {{whole(tensor.shape)}};
  std::vector<Piece> held;
  std::set<Region> seen;
  std::int64_t elements = 0;
  for (std::int64_t rank = 0; rank < plan.mesh.ranks(); ++rank) {
    const auto region = plan.region(tensor, rank);
    if (!region || !seen.insert(*region).second) continue;
    elements += count(*region);
    for (Region& one : boxes_of(*region)) held.push_back({std::move(one), static_cast<std::size_t>(rank)});
  }
  if (elements == count(tensor.shape)) return held;
  // Ranks share some KV heads.
  std::vector<Piece> pieces;
  for (std::size_t p = 0; p < held.size(); ++p) {
    std::vector<Region> left{held[p].region};
    for (std::size_t earlier = 0; earlier < p; ++earlier) left = without(left, held[earlier].region);
    for (Region& one : left) pieces.push_back({std::move(one), held[p].file});
  }
  return pieces;
}

Shape offsets_of(const Region& box) {
  Shape offsets;
  for (const Ranges& ranges : box) offsets.push_back(ranges.empty() ? 0 : ranges.front().begin);
  return offsets;
}

void arrange(const Plan& plan, const std::string& below, Checkpoint& output) {
  for (std::int64_t rank = 0; rank < plan.mesh.ranks(); ++rank)
    output.files.push_back({below + "__" + std::to_string(rank) + "_0.distcp", job_label_bytes, rank});
  for (const PlannedTensor& planned : plan.tensors) {
    StoredTensor tensor{planned.name, planned.dtype, planned.shape, disjoint_boxes(plan, planned)};
    for (Piece& piece : tensor.pieces) place_chunk(output, tensor, piece, output.files[piece.file].size_bytes, nullptr);
    output.tensors.push_back(std::move(tensor));
  }
}

void describe(const Checkpoint& output, const std::string& below, const Extras& extras, const Format::Emit& emit) {
  Metadata metadata;
  // Readers go to each chunk by its offset, so a label before the first is in nobody's way.
  for (const StoredFile& file : output.files) {
    if (file.name.ends_with(".distcp")) emit(file.name, 0, job_label(file));
  }
  Shape ends(output.files.size(), job_label_bytes);
  std::multimap<std::string, std::string> other_names;
  for (const auto& [alias, name] : extras.aliases) other_names.emplace(name, alias);
  for (const StoredTensor& tensor : output.tensors) {
    if (tensor.name == extras.unlisted) continue;
    std::vector<Metadata::Chunk> chunks;
    for (Piece piece : tensor.pieces) {
      const std::int64_t begin = ends[piece.file];
      place_chunk(output, tensor, piece, ends[piece.file], &emit);
      chunks.push_back({piece.region, output.files[piece.file].name.substr(below.size()), {begin, ends[piece.file]}});
    }
    StatePath path =
        output.entries.contains(tensor.name) ? output.entries.at(tensor.name).path : StatePath(1, tensor.name);
    is_opaque(output, tensor.name) ? metadata.add_bytes(path, chunks.front())
                                   : metadata.add_tensor(path, tensor, chunks);
    for (auto [alias, end] = other_names.equal_range(tensor.name); alias != end; ++alias) {
      path.back() = alias->second;
      metadata.add_tensor(path, tensor, chunks);
    }
  }
  const std::string values_file = "__0_1.distcp";
  Range place{0, 0};
  for (const auto& [bytes, names] : extras.values) {
    if (names.empty()) continue;
    place = {place.end, place.end + std::ssize(bytes)};
    emit(below + values_file, place.begin, bytes);
    for (const std::string& name : names) metadata.add_bytes(StatePath(1, name), {{}, values_file, place});
  }
  emit(below + metadata_name, 0, metadata.bytes());
}

}  // namespace shardwright::distcp
