// Laying out a DCP, and writing its archives' headers and its .metadata.
#include <algorithm>
#include <utility>

#include "distcp.hpp"
#include "job_label.hpp"

namespace shardwright::distcp {
namespace {

using opcodes::Code;

constexpr const char* values_file = "__0_1.distcp";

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
    std::vector<Region> left{*held[p].region};
    for (std::size_t earlier = 0; earlier < p; ++earlier) left = without(left, held[earlier].region);
    for (Region& one : left) pieces.push_back({std::move(one), held[p].file});
  }
  return pieces;
}

bool is_opaque(const Checkpoint& output, const std::string& name) {
  return output.entries.contains(name) && output.entries.at(name).is_opaque;
}

/// Emits the bytes around the values in each file. What lies between two chunks is one write.
void emit_wrappings(const Checkpoint& output, const std::string& unlisted, torch::Wrappings& wrappings,
                    const Format::Emit& emit) {
  std::vector<std::vector<std::pair<const StoredTensor*, const Piece*>>> chunks(output.files.size());
  for (const StoredTensor& tensor : output.tensors) {
    if (tensor.name == unlisted) continue;
    for (const Piece& piece : tensor.pieces) chunks[piece.file].emplace_back(&tensor, &piece);
  }
  for (std::size_t f = 0; f < chunks.size(); ++f) {
    const StoredFile& file = output.files[f];
    if (!file.name.ends_with(".distcp")) continue;
    // Readers go to each chunk by its offset, so a label before the first is in nobody's way.
    std::string between = job_label(file);
    std::int64_t offset = 0;
    for (const auto& [tensor, piece] : chunks[f]) {
      std::string after;
      if (!is_opaque(output, tensor->name)) {
        const auto& wrapping = wrappings.of(tensor->dtype, *piece, offset + std::ssize(between));
        after = wrapping.with_crc(piece->checksum.value_or(0));
        between.append(after, 0, wrapping.values_at);
        after.erase(0, wrapping.values_at);
      }
      if (!between.empty()) emit(file.name, offset, between);
      offset = piece->offset_bytes + bytes_of(tensor->dtype, count(piece->region));
      between = std::move(after);
    }
    if (!between.empty()) emit(file.name, offset, between);
  }
}

/// Opcodes with gaps, for what is written many times or at great length.
class Blank {
 public:
  static constexpr const char* gap = "<gap>";

  explicit Blank(std::string_view code) {
    for (std::size_t at = code.find(gap); at != std::string_view::npos; at = code.find(gap)) {
      parts_.emplace_back(code.substr(0, at));
      code.remove_prefix(at + std::string_view(gap).size());
    }
    parts_.emplace_back(code);
  }

  /// What comes before that gap, or after the last.
  const Code& part(std::size_t number) const { return parts_[number]; }

  void fill(std::initializer_list<std::string_view> values, Code& out) const {
    auto part = parts_.begin();
    for (const std::string_view value : values) out.append(*part++).append(value);
    out.append(*part);
  }

 private:
  std::vector<Code> parts_;
};

/// A .metadata file has three tables, and 500 bytes for each chunk. So it is emitted as it is made.
class Metadata {
 public:
  Metadata(const Checkpoint& output, std::string below, const Extras& extras, torch::Wrappings& wrappings,
           const Format::Emit& emit)
      : output_(output), below_(std::move(below)), extras_(extras), wrappings_(wrappings), emit_(emit) {
    for (const auto& [alias, name] : extras.aliases) other_names_.emplace(name, alias);
  }

  void write() && {
    using namespace opcodes;
    const Blank whole(
        document(object("Metadata", text("state_dict_metadata") + dict(Blank::gap) + text("planner_data") +
                                        dict(Blank::gap) + text("storage_data") + dict(Blank::gap) +
                                        text("storage_meta") + of(Data()) + text("version") + text("1.0.0"))));
    const std::array tables{&Metadata::add_item, &Metadata::add_path, &Metadata::add_places};
    for (std::size_t table = 0; table < tables.size(); ++table) {
      pending_ += whole.part(table);
      for_each_item(tables.at(table));
    }
    pending_ += whole.part(tables.size());
    flush();
  }

 private:
  struct Chunk {
    /// Null for bytes.
    const Region* region;
    std::string_view file;
    Range bytes;
  };

  struct Item {
    StatePath path;
    /// Null for bytes.
    const StoredTensor* tensor = nullptr;
    std::vector<Chunk> chunks{};
  };

  /// What a region gives to the first table and to the third.
  struct BoxCodes {
    Code listed;
    Code indexed;
  };

  using Add = void (Metadata::*)(const Item&);

  static constexpr std::size_t stretch_bytes = 1 << 20;

  static Code type(std::string_view name) { return opcodes::global("torch.distributed.checkpoint.metadata", name); }
  static Code object(std::string_view name, const Code& fields) {
    return opcodes::instance(type(name), opcodes::dict(fields));
  }
  static Code size(const Shape& shape) {
    return opcodes::call(opcodes::global("torch", "Size"), opcodes::sizes(shape));
  }

  static Blank blank_place() {
    using namespace opcodes;
    const Code gap = Blank::gap;
    return Blank(object("MetadataIndex", text("fqn") + gap + gap + gap) +
                 instance(global("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
                          dict(text("relative_path") + gap + text("offset") + gap + text("length") + gap)));
  }

  void flush() {
    emit_(below_ + metadata_name, emitted_bytes_, pending_);
    emitted_bytes_ += std::ssize(pending_);
    pending_.clear();
  }

  /// `ends` says how far each file has been gone through.
  Item item_of(const StoredTensor& tensor, Shape& ends) {
    const auto entry = output_.entries.find(tensor.name);
    Item item{entry == output_.entries.end() ? StatePath(1, tensor.name) : entry->second.path};
    if (extras_.path_of) item.path = extras_.path_of(tensor.name);
    if (!is_opaque(output_, tensor.name)) item.tensor = &tensor;
    for (const Piece& piece : tensor.pieces) {
      const std::int64_t begin = ends[piece.file];
      ends[piece.file] +=
          item.tensor != nullptr ? wrappings_.of(tensor.dtype, piece, begin).archive_bytes() : count(piece.region);
      item.chunks.push_back({&*piece.region,
                             std::string_view(output_.files[piece.file].name).substr(below_.size()),
                             {begin, ends[piece.file]}});
    }
    return item;
  }

  void for_each_item(Add add) {
    const auto visit = [&](const Item& item) {
      if (pending_.size() >= stretch_bytes) flush();
      (this->*add)(item);
    };
    Shape ends(output_.files.size(), job_label_bytes);
    for (const StoredTensor& tensor : output_.tensors) {
      if (tensor.name == extras_.unlisted) continue;
      Item item = item_of(tensor, ends);
      visit(item);
      item.tensor = &tensor;
      for (auto [alias, end] = other_names_.equal_range(tensor.name); alias != end; ++alias) {
        item.path.back() = alias->second;
        visit(item);
      }
    }
    Range place{0, 0};
    for (const auto& [bytes, names] : extras_.values) {
      if (!names.empty()) place = {place.end, place.end + std::ssize(bytes)};
      for (const std::string& name : names) visit({StatePath(1, name), nullptr, {{nullptr, values_file, place}}});
    }
  }

  const BoxCodes& codes_of(const Region* region) {
    using namespace opcodes;
    BoxCodes& codes = boxes_[region];
    if (!codes.listed.empty()) return codes;
    const Code offsets = size(offsets_of(*region));
    return codes = {object("ChunkStorageMetadata", text("offsets") + offsets + text("sizes") + size(shape_of(*region))),
                    text("offset") + offsets + text("index")};
  }

  void add_item(const Item& item) {
    using namespace opcodes;
    pending_ += text(dotted(item.path));
    if (item.tensor == nullptr) {
      pending_ += instance(type("BytesStorageMetadata"), "");
      return;
    }
    Code listed;
    for (const Chunk& chunk : item.chunks) listed += codes_of(chunk.region).listed;
    const Code properties =
        instance(type("TensorProperties"),
                 tuple(torch::dtype_code(item.tensor->dtype) +
                       call(global("torch.serialization", "_get_layout"), text("torch.strided")) + of(Data(false)) +
                       call(type("_MEM_FORMAT_ENCODING"), integer(0)) + of(Data(false))));
    pending_ += object("TensorStorageMetadata", text("properties") + properties + text("size") +
                                                    size(item.tensor->shape) + text("chunks") + list(listed));
  }

  void add_path(const Item& item) {
    Code keys;
    for (const Data& key : item.path) keys += opcodes::of(key);
    pending_ += opcodes::text(dotted(item.path)) + opcodes::tuple(keys);
  }

  void add_places(const Item& item) {
    using namespace opcodes;
    const Code name = text(dotted(item.path));
    const auto add = [&](const Chunk& chunk, const Code& key, const Code& index) {
      place_.fill({name, key, index, text(chunk.file), integer(chunk.bytes.begin), integer(chunk.bytes.size())},
                  pending_);
    };
    if (item.tensor == nullptr) return add(item.chunks.front(), text("index"), of(Data()));
    for (const Chunk& chunk : item.chunks)
      add(chunk, codes_of(chunk.region).indexed, integer(&chunk - item.chunks.data()));
  }

  const Checkpoint& output_;
  std::string below_;
  const Extras& extras_;
  torch::Wrappings& wrappings_;
  const Format::Emit& emit_;
  std::multimap<std::string, std::string> other_names_;
  Blank place_ = blank_place();
  std::unordered_map<const Region*, BoxCodes> boxes_;
  Code pending_;
  std::int64_t emitted_bytes_ = 0;
};

}  // namespace

void add_disjoint_boxes(const Plan& plan, Checkpoint& output) {
  add_planned_tensors(plan, output, [&](const PlannedTensor& tensor) { return disjoint_boxes(plan, tensor); });
}

Shape offsets_of(const Region& box) {
  Shape offsets;
  for (const Ranges& ranges : box) offsets.push_back(ranges.empty() ? 0 : ranges.front().begin);
  return offsets;
}

void arrange(const Plan& plan, const std::string& below, Checkpoint& output) {
  for (std::int64_t rank = 0; rank < plan.mesh.ranks(); ++rank)
    output.files.push_back({below + "__" + std::to_string(rank) + "_0.distcp", job_label_bytes, rank});
  add_disjoint_boxes(plan, output);
  torch::Wrappings wrappings;
  for (StoredTensor& tensor : output.tensors) {
    const bool is_bytes = is_opaque(output, tensor.name);
    for (Piece& piece : tensor.pieces) {
      std::int64_t& end = output.files[piece.file].size_bytes;
      if (is_bytes) {
        piece.offset_bytes = std::exchange(end, end + count(piece.region));
        continue;
      }
      const auto& wrapping = wrappings.of(tensor.dtype, piece, end);
      piece.offset_bytes = std::exchange(end, end + wrapping.archive_bytes()) + wrapping.values_at;
      piece.checksum = 0;
      piece.checksum_kind = ChecksumKind::crc32;
    }
  }
}

void describe(const Checkpoint& output, const std::string& below, const Extras& extras, const Format::Emit& emit) {
  torch::Wrappings wrappings;
  emit_wrappings(output, extras.unlisted, wrappings, emit);
  std::int64_t offset = 0;
  for (const auto& [bytes, names] : extras.values) {
    if (!names.empty()) emit(below + values_file, std::exchange(offset, offset + std::ssize(bytes)), bytes);
  }
  Metadata(output, below, extras, wrappings, emit).write();
}

}  // namespace shardwright::distcp
