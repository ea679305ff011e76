#include "archive.hpp"

#include <algorithm>
#include <array>
#include <shardwright/files.hpp>

namespace shardwright::torch {
namespace {

using pickle::Value;

struct TorchType {
  DType dtype;
  std::string_view name;
  /// Newer types have no storage class of their own.
  std::string_view storage{};
};

constexpr auto torch_types = std::to_array<TorchType>({
    {DType::f64, "float64", "DoubleStorage"},
    {DType::f32, "float32", "FloatStorage"},
    {DType::f16, "float16", "HalfStorage"},
    {DType::bf16, "bfloat16", "BFloat16Storage"},
    {DType::i64, "int64", "LongStorage"},
    {DType::i32, "int32", "IntStorage"},
    {DType::i16, "int16", "ShortStorage"},
    {DType::i8, "int8", "CharStorage"},
    {DType::u8, "uint8", "ByteStorage"},
    {DType::boolean, "bool", "BoolStorage"},
    {DType::c64, "complex64", "ComplexFloatStorage"},
    {DType::u64, "uint64"},
    {DType::u32, "uint32"},
    {DType::u16, "uint16"},
    {DType::f8_e4m3, "float8_e4m3fn"},
    {DType::f8_e5m2, "float8_e5m2"},
    {DType::f8_e8m0, "float8_e8m0fnu"},
    {DType::f8_e4m3fnuz, "float8_e4m3fnuz"},
    {DType::f8_e5m2fnuz, "float8_e5m2fnuz"},
});

const TorchType& type_of(DType dtype) {
  const auto* found = std::ranges::find(torch_types, dtype, &TorchType::dtype);
  if (found == torch_types.end()) throw Error("torch has no type for " + std::string(name_of(dtype)) + " elements");
  return *found;
}

Shape dense_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (std::size_t d = shape.size(); d-- > 1;)
    strides[d - 1] = count(Shape{strides[d], std::max<std::int64_t>(1, shape[d])});
  return strides;
}

Range whole_file(Excerpts& file) {
  const auto size = file_size(file.path());
  file.fetch(zip::ends_of({0, size}));
  const std::string start = file.read(0, std::min<std::int64_t>(size, 64));
  if (start.find("\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19") != std::string::npos) {
    throw Error("it is in the format that torch.save wrote before version 1.6, which is no zip",
                {.works = "load it with torch, and save it again"});
  }
  if (!start.starts_with("PK")) throw Error("it is not the zip that torch.save writes");
  return {0, size};
}

/// Throws if the last element lies outside the storage.
void require_within(const Tensor& tensor, std::int64_t offset, std::int64_t elements) {
  if (tensor.strides.size() != tensor.shape.size() || offset < 0) throw Error("a tensor has bad strides");
  if (count(tensor.shape) == 0) return;
  std::int64_t room = elements - 1 - offset;
  for (std::size_t d = 0; d < tensor.shape.size() && room >= 0; ++d)
    room -= count(Shape{tensor.shape[d] - 1, tensor.strides[d]});
  if (room < 0) throw Error("a tensor reaches past the end of its storage");
}

}  // namespace

Archive::Archive(const Location& path, std::optional<Range> bytes, const AwaitTurn& await_turn)
    : fetched_(std::make_unique<Excerpts>(path)),
      directory_(zip::Directory::fetch(*fetched_, bytes ? *bytes : whole_file(*fetched_), "data.pkl", await_turn)) {
  read_pickle(*fetched_, await_turn);
}

Archive::Archive(const Excerpts& file, Range bytes) : directory_(file, bytes) { read_pickle(file, {}); }

void Archive::read_pickle(const Excerpts& file, const AwaitTurn& await_turn) {
  // Its values may take a hundred times as much.
  constexpr std::int64_t small_pickle_bytes = 128 << 10;
  if (directory_.has("byteorder")) {
    const Range order = directory_.find("byteorder").bytes;
    if (order.size() != std::ssize(std::string_view("little"))) throw Error("a big-endian machine wrote it");
  }
  const zip::Record pickled = directory_.find("data.pkl");
  if (pickled.bytes.size() > small_pickle_bytes && await_turn) await_turn();
  document_ = std::make_unique<pickle::Document>(file, pickled.bytes);
  if (pickled.crc != 0 && pickled.crc != zip::crc32_of(document_->bytes())) {
    throw Error("it is damaged: the checksum of its data.pkl fails, so that changed after it was written",
                {.works = "copy or write the file again"});
  }
}

bool is_tensor(const Value& value) {
  return value.kind == Value::Kind::object && value.name().starts_with("_rebuild_") &&
         value.callee->text.starts_with("torch.");
}

bool has_tensor_attributes(const Value& tensor) {
  constexpr std::size_t attributes = 3;
  const bool takes_any = tensor.name() == "_rebuild_from_type_v2" || tensor.name() == "_rebuild_parameter_with_state";
  return takes_any && tensor.arguments->items.size() > attributes && tensor.argument(attributes).has_storage;
}

Tensor Archive::tensor(const Value& value) const {
  if (!is_tensor(value)) throw Error("its pickle lacks a tensor where one belongs");
  const Value& inner = value.name().starts_with("_rebuild_parameter") ? value.argument(0) : value;
  // A tensor with attributes, or of a subclass, names the function that builds it and holds its arguments.
  const bool is_wrapped = inner.name() == "_rebuild_from_type_v2";
  const std::string_view builder = is_wrapped ? inner.argument(0).name() : inner.name();
  const bool has_dtype = builder == "_rebuild_tensor_v3";
  if (!is_tensor(inner) || (builder != "_rebuild_tensor_v2" && !has_dtype)) {
    throw Error("it is no plain tensor, but " +
                (is_wrapped ? "a " + std::string(inner.argument(1).name()) : "one of " + std::string(builder)));
  }
  const Value& arguments = is_wrapped ? inner.argument(2) : *inner.arguments;
  const Value& storage = arguments.item(0);
  const std::size_t flags = has_dtype ? 7 : 6;
  if (arguments.items.size() > flags && !arguments.item(flags).items.empty())
    throw Error("it is a conjugated or negated view, whose bytes are not its values");

  Tensor tensor{dtype_from(has_dtype ? arguments.item(6) : storage.argument(1)), arguments.item(2).as_sizes(),
                arguments.item(3).as_sizes()};
  tensor.storage = directory_.find("data/" + storage.argument(2).as_text());
  const Range record = tensor.storage.bytes;
  const std::int64_t offset = arguments.item(1).as_int();
  require_within(tensor, offset, record.size() / bytes_of(tensor.dtype, 1));
  tensor.offset_bytes = record.begin + (count(tensor.shape) == 0 ? 0 : bytes_of(tensor.dtype, offset));

  const Shape dense = dense_strides(tensor.shape);
  for (std::size_t d = 0; d < dense.size(); ++d) {
    if (tensor.shape[d] <= 1 || count(tensor.shape) == 0) tensor.strides[d] = dense[d];
  }
  if (tensor.strides == dense) tensor.strides.clear();
  return tensor;
}

DType dtype_from(const Value& global) {
  for (const TorchType& type : torch_types) {
    if (!global.name().empty() && (global.name() == type.name || global.name() == type.storage)) return type.dtype;
  }
  throw Error("safetensors has no type for torch." + std::string(global.name()));
}

opcodes::Code dtype_code(DType dtype) { return opcodes::global("torch", type_of(dtype).name); }

opcodes::Code ArchiveLayout::add(DType dtype, Piece& piece) {
  using namespace opcodes;
  const Shape shape = shape_of(piece.region);
  const std::string_view typed = type_of(dtype).storage;
  const std::string key = std::to_string(storages_++);
  const std::int64_t size = bytes_of(dtype, count(shape));
  const Code storage =
      tuple(text("storage") + (typed.empty() ? global("torch.storage", "UntypedStorage") : global("torch", typed)) +
            text(key) + text("cpu") + integer(typed.empty() ? size : count(shape))) +
      'Q';
  piece.checksum = piece.checksum.value_or(0);
  piece.checksum_kind = ChecksumKind::crc32;
  piece.offset_bytes = zip_.reserve("data/" + key, size, static_cast<std::uint32_t>(*piece.checksum));
  return call(global("torch._utils", typed.empty() ? "_rebuild_tensor_v3" : "_rebuild_tensor_v2"),
              storage + integer(0) + sizes(shape) + sizes(dense_strides(shape)) + of(Data(false)) +
                  call(global("collections", "OrderedDict"), "") + (typed.empty() ? dtype_code(dtype) : ""));
}

std::int64_t ArchiveLayout::finish(const opcodes::Code& root) {
  zip_.add("data.pkl", opcodes::document(root));
  zip_.add("byteorder", "little");
  zip_.add("version", "3\n");
  return zip_.finish();
}

void ArchiveLayout::emit(const std::string& file, const Format::Emit& emit) const {
  for (const auto& [offset, bytes] : zip_.literals()) emit(file, offset, bytes);
}

std::string Wrappings::Wrapping::with_crc(std::uint64_t crc) const {
  std::string filled = bytes;
  for (const std::int64_t at : crcs_at)
    filled.replace(at, 4, opcodes::little_endian(static_cast<std::int64_t>(crc), 4));
  return filled;
}

const Wrappings::Wrapping& Wrappings::of(DType dtype, const Piece& piece, std::int64_t start) {
  const std::int64_t size = bytes_of(dtype, count(piece.region));
  start %= zip::alignment_for(size);
  auto& [region, wrapping] = made_[{&*piece.region, dtype, start}];
  if (!wrapping.bytes.empty()) return wrapping;
  region = piece.region;
  Piece placed{piece.region};
  ArchiveLayout layout(start);
  layout.finish(layout.add(dtype, placed));
  const auto [in_header, in_directory] = layout.first_crc_offsets();
  wrapping = {{}, placed.offset_bytes - start, size, {in_header - start, in_directory - start - size}};
  layout.emit("", [all = &wrapping.bytes](const std::string&, std::int64_t, std::string_view bytes) { *all += bytes; });
  return wrapping;
}

std::string saved(const opcodes::Code& value) {
  ArchiveLayout layout(0);
  layout.finish(value);
  std::string all;
  layout.emit("", [&](const std::string&, std::int64_t, std::string_view bytes) { all += bytes; });
  return all;
}

}  // namespace shardwright::torch
