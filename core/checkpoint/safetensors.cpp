#include "checkpoint/safetensors.hpp"

#include <fmt/format.h>

#include <bit>
#include <cstring>
#include <map>
#include <mutex>
#include <numeric>
#include <shardwright/checked.hpp>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>
#include <unordered_map>
#include <unordered_set>

#include "base/file.hpp"
#include "base/parse.hpp"
#include "checkpoint/json_scanner.hpp"
#include "storage/hash.hpp"
#include "storage/reading.hpp"

namespace shardwright::safetensors {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are copied as the files store them");

constexpr std::int64_t page_bytes = 4096;
constexpr std::int64_t most_aligned_bytes = 256 << 10;
constexpr std::int64_t large_header_bytes = 2 << 20;

Error unreadable(const Location& path, const std::string& cause, const std::string& works = {}) {
  return Error(fmt::format("cannot read {}", path.string()), {.cause = cause, .works = works});
}

Error cut_off(const Location& path, const ReadableFile& file, std::int64_t needed) {
  return unreadable(path,
                    fmt::format("it is cut off (truncated): it has {} bytes and needs {}", with_commas(file.size()),
                                with_commas(needed)),
                    "download or copy it again");
}

std::int64_t size_of(const Entry& entry) { return bytes_of(entry.dtype, count(entry.shape)); }

Entry entry_from(const std::string& name, const Data& data, std::int64_t data_start) {
  Entry entry{name, dtype_from(data.at("dtype")), shape_from(data.at("shape"))};
  const Shape ends = data.at("data_offsets").as_ints();
  if (ends.size() != 2 || ends[0] < 0 || ends[1] < ends[0] || ends[1] - ends[0] != size_of(entry)) {
    throw Error(fmt::format("its data_offsets {} do not span the {} bytes of {} {}", bracketed(ends), size_of(entry),
                            name_of(entry.dtype), bracketed(entry.shape)));
  }
  entry.offset_bytes = checked_add(data_start, ends[1]) - size_of(entry);
  return entry;
}

Data metadata_from(Data table) {
  for (const auto& entry : table.as_table()) entry.second.as_text();
  return table;
}

void parse_entries(std::string_view text, const Location& path, Header& header) {
  const Data json =
      parse_json(text, fmt::format("the header of {}", path.string()),
                 {.inner_keys = max_metadata_keys, .list_items = max_dims, .items_noun = "dims in a shape"});
  if (!json.is_table()) throw unreadable(path, "its header is not a JSON object");
  for (const auto& [name, data] : json.as_table()) {
    try {
      if (name == metadata_key) {
        header.metadata = metadata_from(data);
      } else {
        header.entries.push_back(entry_from(name, data, length_bytes + std::ssize(header.text)));
      }
    } catch (const Error& problem) {
      throw unreadable(path, fmt::format("{}: {}", name, problem.what()));
    }
  }
}

/// Reads a header whose entries end in their offsets. Like tensors have the same text before those, which is parsed
/// once.
class EntryScan {
 public:
  EntryScan(std::string_view text, std::int64_t data_start) : text_(text), data_start_(data_start) {}

  std::pair<std::vector<Entry>, Data> run() && {
    JsonScanner::require_modest(text_.rest());
    names_.reserve(text_.rest().size() / 100);
    text_.expect("{");
    do {
      const std::string_view name = text_.skip_spaces().expect("\"").plain();
      JsonScanner::require(names_.insert(name).second);
      text_.expect("\":").skip_spaces();
      name == metadata_key ? add_metadata() : add_entry(name);
    } while (text_.take(","));
    JsonScanner::require(text_.rest() == "}");
    return {std::move(entries_), std::move(metadata_)};
  }

 private:
  static constexpr std::size_t longest_entry_bytes = 1024;

  void add_metadata() {
    const std::string_view rest = text_.rest();
    std::size_t at = 0;
    std::int64_t keys = 1;
    for (bool is_quoted = false; at < rest.size() && (is_quoted || rest[at] != '}'); ++at) {
      if (rest[at] == '"') is_quoted = !is_quoted;
      if (!is_quoted && rest[at] == ',') JsonScanner::require(++keys <= max_metadata_keys);
      if (rest[at] == '\\') ++at;
    }
    metadata_ = JsonScanner::with_parsed(text_.next(at + 1), metadata_from);
  }

  const Entry& like_of(std::string_view start) {
    const auto [like, is_new] = likes_.try_emplace(start);
    if (is_new) {
      like->second = JsonScanner::with_parsed(std::string(start) + "0,0]}", [](const Data& data) {
        JsonScanner::require(data.as_table().size() == 3 && data.as_table().back().first == "data_offsets" &&
                             data["data_offsets"].as_list().size() == 2);
        Entry entry{{}, dtype_from(data.at("dtype")), shape_from(data.at("shape"))};
        size_of(entry);  // Throws if its elements do not fill whole bytes.
        return entry;
      });
    }
    return like->second;
  }

  void add_entry(std::string_view name) {
    const std::size_t end = text_.rest().find('}');
    JsonScanner::require(end <= longest_entry_bytes);
    Entry& entry = entries_.emplace_back(like_of(text_.next(text_.rest().rfind('[', end) + 1)));
    const std::int64_t begin = text_.number();
    const std::int64_t size = text_.expect(",").skip_spaces().number() - begin;
    JsonScanner::require(size == size_of(entry) && begin + size <= INT64_MAX - data_start_);
    text_.expect("]}");
    entry.name = name;
    entry.offset_bytes = data_start_ + begin;
  }

  JsonScanner text_;
  std::int64_t data_start_;
  std::unordered_set<std::string_view> names_;
  std::unordered_map<std::string_view, Entry> likes_;
  std::vector<Entry> entries_;
  Data metadata_;
};

/// A file's pieces, in the order of their tensors.
using FilePieces = std::vector<std::pair<const StoredTensor*, const Piece*>>;

std::vector<FilePieces> pieces_by_file(const Checkpoint& output) {
  std::vector<FilePieces> files(output.files.size());
  for (const StoredTensor& tensor : output.tensors) {
    for (const Piece& piece : tensor.pieces) files[piece.file].emplace_back(&tensor, &piece);
  }
  return files;
}

Slots slots_of(const FilePieces& pieces) {
  std::map<std::pair<const Region*, DType>, std::pair<std::size_t, std::int64_t>> kinds;
  Slots slots;
  slots.reserve(pieces.size());
  for (const auto& [tensor, piece] : pieces) {
    const auto& later = pieces[std::min(slots.size() + prefetched_slots, pieces.size() - 1)];
    __builtin_prefetch(later.first);
    __builtin_prefetch(later.second);
    __builtin_prefetch(&later.second->checksum);
    const auto [found, is_new] = kinds.try_emplace({&*piece->region, tensor->dtype}, kinds.size(), 0);
    auto& [kind, size_bytes] = found->second;
    if (is_new) size_bytes = bytes_of(tensor->dtype, count(piece->region));
    slots.push_back({tensor, piece, tensor->name, piece->checksum.value_or(0), size_bytes, kind});
  }
  return slots;
}

Slots in_stored_order(const Slots& slots) {
  constexpr int roundest = std::countr_zero(static_cast<std::uint64_t>(most_aligned_bytes));
  const auto place_of = [](const Slot& slot) {
    return roundest - std::countr_zero(static_cast<std::uint64_t>(slot.size_bytes | most_aligned_bytes));
  };
  std::array<std::size_t, roundest + 2> starts{};
  for (const Slot& slot : slots) ++starts.at(place_of(slot) + 1);
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  Slots ordered(slots.size());
  for (const Slot& slot : slots) ordered[starts.at(place_of(slot))++] = slot;
  return ordered;
}

/// Calls `visit` for the files side by side, with their slots and whether all names are plain.
void for_each_file(const Checkpoint& output, const std::function<void(std::size_t, const Slots&, bool)>& visit) {
  const bool are_names_plain = std::ranges::all_of(
      output.tensors, [](const StoredTensor& tensor) { return plain_size(tensor.name) == tensor.name.size(); });
  std::vector<FilePieces> files = pieces_by_file(output);
  side_by_side({}, files.size(), [&](std::size_t f, const AwaitTurn& /*await_turn*/) {
    const Slots slots = in_stored_order(slots_of(std::exchange(files[f], {})));
    visit(f, slots, are_names_plain);
  });
}

}  // namespace

std::int64_t read_length(const Location& path, const ReadableFile& file) {
  const std::string start = file.read_text(0, std::min<std::int64_t>(file.size(), 64));
  refuse_lfs_pointer(path, start);
  if (std::ssize(start) < length_bytes) throw cut_off(path, file, length_bytes);
  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), sizeof length);
  if (length > max_json_bytes) {
    if (start.starts_with("PK\3\4"))
      throw unreadable(path, "it is a zip archive, as torch.save writes, not safetensors");
    if (start.starts_with("<")) throw unreadable(path, "it is a web page, not safetensors", "download it again");
    throw unreadable(
        path, fmt::format("it is not safetensors, or is damaged: it claims a header of {} bytes, and the limit is {}",
                          length, with_commas(max_json_bytes)));
  }
  const std::int64_t end = length_bytes + static_cast<std::int64_t>(length);
  if (end > file.size()) throw cut_off(path, file, end);
  return end - length_bytes;
}

DType dtype_from(const Data& name) {
  const auto dtype = parse_dtype(name.as_text());
  if (!dtype || name_of(*dtype) != name.as_text())
    throw Error(fmt::format("{} is not a safetensors dtype", name.json()), {.where = name.origin()});
  return *dtype;
}

Shape shape_from(const Data& sizes) {
  if (std::ssize(sizes.as_list()) > max_dims)
    throw Error(fmt::format("a shape has more than {} dims", max_dims), {.where = sizes.origin()});
  Shape shape;
  std::int64_t bits = 64;  // Sizes beside a zero must not overflow either.
  for (const Data& size : sizes.as_list()) {
    shape.push_back(size.as_count(0));
    bits = checked_multiply(bits, std::max<std::int64_t>(1, shape.back()));
  }
  return shape;
}

Header read_header(const Location& path, const AwaitTurn& await_turn) {
  const auto file = open_file(path);
  const std::int64_t length = read_length(path, *file);
  if (length > large_header_bytes && await_turn) await_turn();
  Header header{
      .entries = {}, .metadata = {}, .text = file->read_text(length_bytes, length), .file_bytes = file->size()};
  const std::string_view json = std::string_view(header.text).substr(0, header.text.find_last_not_of(' ') + 1);
  std::int64_t reached = length_bytes + length;
  if (auto scanned = JsonScanner::if_usual([&] { return EntryScan(json, reached).run(); })) {
    std::tie(header.entries, header.metadata) = std::move(*scanned);
  } else {
    parse_entries(json, path, header);
  }
  const auto is_before = [](const Entry& a, const Entry& b) {
    return a.offset_bytes != b.offset_bytes ? a.offset_bytes < b.offset_bytes : size_of(a) < size_of(b);
  };
  if (!std::ranges::is_sorted(header.entries, is_before)) std::ranges::stable_sort(header.entries, is_before);
  for (const Entry& entry : header.entries) {
    if (entry.offset_bytes != reached) {
      throw unreadable(
          path, fmt::format("{} {}", entry.name,
                            entry.offset_bytes < reached ? "overlaps the tensor before it" : "has a gap before it"));
    }
    reached = checked_add(reached, size_of(entry));
  }
  if (reached > header.file_bytes) throw cut_off(path, *file, reached);
  if (reached < header.file_bytes)
    throw unreadable(
        path, fmt::format("its last tensor is followed by {}", plural(header.file_bytes - reached, "stray byte")));
  return header;
}

void write_dtype_and_shape(DType dtype, const Region& region, JsonText& text) {
  text << R"(":{"dtype":")" << name_of(dtype) << R"(","shape":[)";
  for (const Ranges& ranges : region) text.next() << count(ranges);
  text << R"(],"data_offsets":[)";
}

HeaderText::HeaderText(Put put, bool are_names_plain)
    : put_(std::move(put)),
      are_names_plain_(are_names_plain),
      text_(put_ ? JsonText::Keeps::text : JsonText::Keeps::size) {
  text_ << opening;
}

void HeaderText::spill(std::size_t bytes) {
  const std::string_view stretch = text_.text().substr(0, bytes);
  for (std::int64_t at = 0; at < std::ssize(stretch); at += hashed_block_bytes)
    checksum_ +=
        hash_block(bytes_in(stretch.substr(at, hashed_block_bytes)), (spilled_bytes_ + at) / hashed_block_bytes);
  if (spilled_bytes_ == 0) {
    start_.assign(length_bytes, '\0').append(stretch);
  } else if (!stretch.empty()) {
    put_(length_bytes + spilled_bytes_, stretch);
  }
  spilled_bytes_ += std::ssize(stretch);
  text_.drop(bytes);
}

std::int64_t HeaderText::finish(const Slots& slots, std::optional<std::size_t> seal_at) {
  std::int64_t data_bytes = 0;
  const auto write_kind = [](const Slot& slot, JsonText& text) {
    write_dtype_and_shape(slot.tensor->dtype, slot.piece->region, text);
  };
  for_each(slots, 1, write_kind, [&](std::string_view name, std::string_view kind, const Slot& slot) {
    if (name == metadata_key)
      throw Error(fmt::format("safetensors cannot hold a tensor named {}", metadata_key), {.works = "a [[rename]]"});
    (text_ << ",\"").add_name(name) << kind << data_bytes;
    data_bytes = checked_add(data_bytes, slot.size_bytes);
    text_ << "," << data_bytes << "]}";
  });
  text_ << "}";
  // Padding stays under a 200th of a large file.
  const auto edge = std::clamp(static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(data_bytes) / 200)),
                               page_bytes, most_aligned_bytes);
  const std::int64_t length = ceil_divide(length_bytes + text_.size(), edge) * edge - length_bytes;
  if (length > max_json_bytes) {
    throw Error(
        fmt::format("one file would hold too many tensors: its header may have {}", human_bytes(max_json_bytes)),
        {.works = "more files: a larger --pp, or a smaller --max-file-size"});
  }
  if (put_) {
    text_ << std::string(static_cast<std::size_t>(length - text_.size()), ' ');
    spill(text_.text().size());
    std::memcpy(start_.data(), &length, sizeof length);
    if (seal_at) std::ranges::copy(to_hex(checksum_), start_.data() + length_bytes + *seal_at);
    put_(0, start_);
  }
  return length_bytes + length;
}

void place_pieces(Checkpoint& output, const WriteHeader& write) {
  for_each_file(output, [&](std::size_t file, const Slots& slots, bool are_names_plain) {
    HeaderText measured({}, are_names_plain);
    std::int64_t offset = write(file, slots, measured);
    for (std::size_t s = 0; s < slots.size(); ++s) {
      const Slot& later = slots[std::min(s + prefetched_slots, slots.size() - 1)];
      __builtin_prefetch(&later.tensor->pieces);
      __builtin_prefetch(later.piece, 1);
      std::vector<Piece>& pieces = output.tensors[slots[s].tensor - output.tensors.data()].pieces;
      pieces[slots[s].piece - pieces.data()].offset_bytes =
          std::exchange(offset, checked_add(offset, slots[s].size_bytes));
    }
    output.files[file].size_bytes = offset;
  });
}

void emit_headers(const Checkpoint& output, const WriteHeader& write, const Format::Emit& emit) {
  std::mutex emitting;
  for_each_file(output, [&](std::size_t file, const Slots& slots, bool are_names_plain) {
    const auto put = [&](std::int64_t offset, std::string_view bytes) {
      const std::lock_guard lock(emitting);
      emit(output.files[file].name, offset, bytes);
    };
    HeaderText header(put, are_names_plain);
    write(file, slots, header);
  });
}

}  // namespace shardwright::safetensors

namespace shardwright {
namespace {

constexpr const char* file_job_key = "shardwright_job";

safetensors::WriteHeader header_with(const Checkpoint& output, const std::vector<Data>& metadata) {
  return [&](std::size_t f, const safetensors::Slots& slots, safetensors::HeaderText& header) {
    Data table = metadata.at(f);
    // Ranks' files may be written on several machines, so each says which job it is of.
    if (output.files[f].rank) table.set(file_job_key, to_hex(output.files[f].job.value_or(0)));
    header.metadata() << table.json();
    return header.finish(slots);
  };
}

}  // namespace

Checkpoint read_safetensors(const Location& path) { return read_safetensors(path, {}); }

Checkpoint read_safetensors(const Location& path, const AwaitTurn& await_turn) {
  safetensors::Header header = safetensors::read_header(path, await_turn);
  std::string().swap(header.text);
  Checkpoint checkpoint;
  checkpoint.folder = path.parent_path();
  checkpoint.files.push_back({path.filename(), header.file_bytes});
  if (header.metadata.has(file_job_key)) checkpoint.files.front().job = from_hex(header.metadata[file_job_key]);
  checkpoint.metadata = std::move(header.metadata);
  checkpoint.tensors.reserve(header.entries.size());
  std::map<Shape, CopyOnWrite<Region>> regions;
  for (safetensors::Entry& entry : header.entries) {
    const auto [region, is_new] = regions.try_emplace(entry.shape);
    if (is_new) region->second = whole(entry.shape);
    Piece piece{region->second, 0, entry.offset_bytes};
    checkpoint.tensors.push_back({std::move(entry.name), entry.dtype, std::move(entry.shape)});
    checkpoint.tensors.back().pieces.push_back(std::move(piece));
  }
  return checkpoint;
}

void arrange_safetensors(Checkpoint& output, const std::vector<Data>& metadata) {
  safetensors::place_pieces(output, header_with(output, metadata));
}

void describe_safetensors(const Checkpoint& output, const std::vector<Data>& metadata, const Format::Emit& emit) {
  safetensors::emit_headers(output, header_with(output, metadata), emit);
}

}  // namespace shardwright
