#include "checkpoint/safetensors.hpp"

#include <fmt/format.h>

#include <bit>
#include <cstring>
#include <shardwright/checked.hpp>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "base/parse.hpp"
#include "storage/hash.hpp"
#include "storage/reading.hpp"

namespace shardwright::safetensors {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are copied as the files store them");

constexpr std::string_view metadata_key = "__metadata__";
constexpr std::string_view opening = R"({"__metadata__":)";
constexpr std::int64_t page_bytes = 4096;
constexpr std::int64_t most_aligned_bytes = 256 << 10;

Error unreadable(const Location& path, const std::string& cause, const std::string& works = {}) {
  return Error(fmt::format("cannot read {}", path.string()), {.cause = cause, .works = works});
}

Error cut_off(const Location& path, const ReadableFile& file, std::int64_t needed) {
  return unreadable(path,
                    fmt::format("it is cut off (truncated): it has {} bytes and needs {}", with_commas(file.size()),
                                with_commas(needed)),
                    "download or copy it again");
}

std::string read_text(const Location& path, const ReadableFile& file) {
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
  return file.read_text(length_bytes, end - length_bytes);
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

}  // namespace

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

Header read_header(const Location& path) {
  const auto file = open_file(path);
  Header header{.entries = {}, .metadata = {}, .text = read_text(path, *file), .file_bytes = file->size()};
  const Data json =
      parse_json(std::string_view(header.text).substr(0, header.text.find_last_not_of(' ') + 1),
                 fmt::format("the header of {}", path.string()),
                 {.inner_keys = max_metadata_keys, .list_items = max_dims, .items_noun = "dims in a shape"});
  if (!json.is_table()) throw unreadable(path, "its header is not a JSON object");

  std::int64_t reached = length_bytes + std::ssize(header.text);
  for (const auto& [name, data] : json.as_table()) {
    try {
      if (name == metadata_key) {
        for (const auto& entry : data.as_table()) entry.second.as_text();
        header.metadata = data;
      } else {
        header.entries.push_back(entry_from(name, data, reached));
      }
    } catch (const Error& problem) {
      throw unreadable(path, fmt::format("{}: {}", name, problem.what()));
    }
  }
  std::ranges::stable_sort(header.entries, {},
                           [](const Entry& entry) { return std::pair(entry.offset_bytes, size_of(entry)); });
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

std::vector<std::vector<Slot>> slots_by_file(const Checkpoint& output) {
  std::vector<std::vector<Slot>> files(output.files.size());
  for (const StoredTensor& tensor : output.tensors) {
    for (std::size_t p = 0; p < tensor.pieces.size(); ++p)
      files[tensor.pieces[p].file].push_back({&tensor, p, bytes_of(tensor.dtype, count(tensor.pieces[p].region))});
  }
  const auto roundness = [](const Slot& slot) {
    return std::countr_zero(static_cast<std::uint64_t>(slot.size_bytes | most_aligned_bytes));
  };
  for (auto& slots : files) std::ranges::stable_sort(slots, std::greater{}, roundness);
  return files;
}

void HeaderText::add(std::string_view name, const Slot& slot) {
  if (name == metadata_key)
    throw Error(fmt::format("safetensors cannot hold a tensor named {}", metadata_key), {.works = "a [[rename]]"});
  entries_ << ",\"" << name << R"(":{"dtype":")" << name_of(slot.tensor->dtype) << R"(","shape":[)";
  for (const Ranges& ranges : slot.tensor->pieces[slot.piece].region) entries_.next() << count(ranges);
  entries_ << R"(],"data_offsets":[)" << data_bytes_;
  data_bytes_ = checked_add(data_bytes_, slot.size_bytes);
  entries_ << "," << data_bytes_ << "]}";
}

std::int64_t HeaderText::size(std::int64_t metadata_bytes) const {
  // Padding stays under a 200th of a large file.
  const auto edge = std::clamp(static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(data_bytes_) / 200)),
                               page_bytes, most_aligned_bytes);
  const std::int64_t size =
      ceil_divide(length_bytes + std::ssize(opening) + metadata_bytes + entries_.size() + 1, edge) * edge;
  if (size - length_bytes > max_json_bytes) {
    throw Error(
        fmt::format("one file would hold too many tensors: its header may have {}", human_bytes(max_json_bytes)),
        {.works = "more files: a larger --pp, or a smaller --max-file-size"});
  }
  return size;
}

void HeaderText::write(std::initializer_list<std::string_view> metadata, std::string& out) const {
  std::int64_t metadata_bytes = 0;
  for (const std::string_view part : metadata) metadata_bytes += std::ssize(part);
  const std::int64_t total = size(metadata_bytes);
  const auto length = std::bit_cast<std::array<char, length_bytes>>(total - length_bytes);
  out.reserve(static_cast<std::size_t>(total));
  out.assign(length.begin(), length.end()).append(opening);
  for (const std::string_view part : metadata) out.append(part);
  out.append(entries_.text()).append("}").resize(static_cast<std::size_t>(total), ' ');
}

void HeaderText::clear() {
  entries_.clear();
  data_bytes_ = 0;
}

std::string header_of(const std::vector<Slot>& slots, const Data& metadata) {
  HeaderText header;
  std::string text;
  for (const Slot& slot : slots) header.add(escaped(slot.tensor->name, text), slot);
  header.write({metadata.json()}, text);
  return text;
}

void place_pieces(Checkpoint& output,
                  const std::function<std::int64_t(std::size_t, const std::vector<Slot>&)>& header_bytes) {
  const auto files = slots_by_file(output);
  for (std::size_t f = 0; f < files.size(); ++f) {
    std::int64_t offset = header_bytes(f, files[f]);
    for (const Slot& slot : files[f]) {
      output.tensors[static_cast<std::size_t>(slot.tensor - output.tensors.data())].pieces[slot.piece].offset_bytes =
          offset;
      offset = checked_add(offset, slot.size_bytes);
    }
    output.files[f].size_bytes = offset;
  }
}

}  // namespace shardwright::safetensors

namespace shardwright {
namespace {

constexpr const char* file_job_key = "shardwright_job";

/// Ranks' files may be written on several machines, so each says which job it is of.
Data with_job_of(const StoredFile& file, Data metadata) {
  if (file.rank) metadata.set(file_job_key, to_hex(file.job.value_or(0)));
  return metadata;
}

}  // namespace

Checkpoint read_safetensors(const Location& path) {
  safetensors::Header header = safetensors::read_header(path);
  Checkpoint checkpoint;
  checkpoint.folder = path.parent_path();
  checkpoint.files.push_back({path.filename(), header.file_bytes});
  if (header.metadata.has(file_job_key)) checkpoint.files.front().job = from_hex(header.metadata[file_job_key]);
  checkpoint.metadata = std::move(header.metadata);
  checkpoint.tensors.reserve(header.entries.size());
  for (safetensors::Entry& entry : header.entries) {
    Piece piece{whole(entry.shape), 0, entry.offset_bytes};
    checkpoint.tensors.push_back({std::move(entry.name), entry.dtype, std::move(entry.shape)});
    checkpoint.tensors.back().pieces.push_back(std::move(piece));
  }
  return checkpoint;
}

void arrange_safetensors(Checkpoint& output, const std::vector<Data>& metadata) {
  safetensors::place_pieces(output, [&](std::size_t file, const auto& slots) {
    return std::ssize(safetensors::header_of(slots, with_job_of(output.files[file], metadata.at(file))));
  });
}

void describe_safetensors(const Checkpoint& output, const std::vector<Data>& metadata, const Format::Emit& emit) {
  const auto slots = safetensors::slots_by_file(output);
  for (std::size_t f = 0; f < slots.size(); ++f)
    emit(output.files[f].name, 0, safetensors::header_of(slots[f], with_job_of(output.files[f], metadata.at(f))));
}

}  // namespace shardwright
