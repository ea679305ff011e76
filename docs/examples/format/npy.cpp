// A checkpoint format: one of numpy's .npy files for each tensor. It says where the bytes lie, and the host moves them.
#include <algorithm>
#include <map>
#include <regex>
#include <shardwright/files.hpp>
#include <shardwright/plugin.hpp>

namespace {
using namespace shardwright;

/// The header that is written has this size, which keeps the data aligned.
constexpr std::int64_t header_bytes = 256;
const std::string magic("\x93NUMPY\x01\x00", 8);
const std::map<DType, std::string> codes{{DType::f32, "<f4"}, {DType::f16, "<f2"}, {DType::i64, "<i8"}};

std::string header_of(const StoredTensor& tensor) {
  std::string shape;
  for (const std::int64_t size : tensor.shape) shape += std::to_string(size) + ",";
  std::string header = magic + static_cast<char>(header_bytes - 10) + '\0' + "{'descr': '" + codes.at(tensor.dtype) +
                       "', 'fortran_order': False, 'shape': (" + shape + ")}";
  header.resize(header_bytes - 1, ' ');
  return header + '\n';
}

void add_tensor(const Location& file, Checkpoint& checkpoint) {
  const std::string start = read_bytes(file, 0, 10);
  const std::int64_t length = static_cast<unsigned char>(start[8]) + 256 * static_cast<unsigned char>(start[9]);
  const std::string header = read_bytes(file, 10, std::min<std::int64_t>(length, 1024));
  static const std::regex fields(R"('descr': '(...)', 'fortran_order': False, 'shape': \(([\d, ]*?),?\))");
  std::smatch found;
  const bool fits = start.starts_with(magic) && std::regex_search(header, found, fields);
  const auto code = std::ranges::find_if(codes, [&](const auto& one) { return fits && one.second == found.str(1); });
  if (code == codes.end()) throw Error(file.string() + " is no row-major array of float32, float16 or int64");

  const Shape shape = parse_json("[" + found.str(2) + "]", file.string()).as_ints();
  if (file_size(file) - 10 - length != bytes_of(code->first, count(shape)))
    throw Error(file.string() + " is not of the size that its header gives");
  checkpoint.tensors.push_back(
      {file.stem(), code->first, shape, {{whole(shape), checkpoint.files.size(), 10 + length}}});
  checkpoint.files.push_back({file.filename(), file_size(file)});
}

class Npy final : public Format {
 public:
  int recognise(const Location& path) const override {
    const auto is_weight = [](const Location& file) { return file.string().ends_with(".weight.npy"); };
    return is_directory(path) && std::ranges::any_of(list_folder(path), is_weight) ? 2 : 0;
  }

  Checkpoint read(const Location& path) const override {
    Checkpoint checkpoint;
    checkpoint.folder = path;
    for (const Location& file : list_folder(path)) {
      if (file.extension() == ".npy") add_tensor(file, checkpoint);
    }
    return checkpoint;
  }

  void arrange(const Plan& plan, const Data& /*options*/, Checkpoint& output) const override {
    if (plan.mesh.ranks() > 1) throw Error("these files hold whole tensors", {.works = "no layout"});
    for (const PlannedTensor& tensor : plan.tensors) {
      if (!codes.contains(tensor.dtype)) throw Error("numpy has no type for " + tensor.name, {.works = "--dtype f32"});
      const Piece piece{whole(tensor.shape), output.files.size(), header_bytes};
      output.tensors.push_back({tensor.name, tensor.dtype, tensor.shape, {piece}});
      output.files.push_back({tensor.name + ".npy", header_bytes + bytes_of(tensor.dtype, count(tensor.shape))});
    }
  }

  void describe(const Plan& /*plan*/, const Checkpoint& output, const Emit& emit) const override {
    for (const StoredTensor& tensor : output.tensors) emit(tensor.name + ".npy", 0, header_of(tensor));
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("npy", registry) { registry.add<Npy>("npy"); }
