// A format of one file with no header. The variable FORMAT_FAULT plants a mistake in what it tells the host.
#include <cstdlib>
#include <shardwright/format.hpp>
#include <shardwright/plugin.hpp>

namespace {
using namespace shardwright;

void plant_fault(Checkpoint& checkpoint) {
  const char* chosen = std::getenv("FORMAT_FAULT");
  const std::string fault = chosen == nullptr ? "" : chosen;
  StoredTensor& tensor = checkpoint.tensors.back();
  Piece& piece = tensor.pieces.front();
  if (fault == "file") piece.file = 7;
  if (fault == "dims") piece.region.pop_back();
  if (fault == "range") ++piece.region[0][0].end;
  if (fault == "strides") piece.strides.assign(tensor.shape.size() + 1, 1);
  if (fault == "literal") piece.literal = "abcd";
  if (fault == "columns") piece.strides.assign(tensor.shape.size(), 1);
  if (fault == "gap") --piece.region[0][0].end;
  if (fault == "overlap") piece.offset_bytes -= 4;
  if (fault == "end") piece.offset_bytes += 4;
  if (fault == "dtype") tensor.dtype = DType::f16;
  if (fault == "order") std::swap(tensor, checkpoint.tensors.front());
  if (fault == "omit") checkpoint.tensors.pop_back();
}

class Raw final : public Format {
 public:
  int recognise(const Location& path) const override { return exists(path / "raw.data") ? 2 : 0; }

  /// Takes the file for one tensor of floats.
  Checkpoint read(const Location& path) const override {
    Checkpoint checkpoint;
    checkpoint.folder = path;
    checkpoint.files.push_back({"raw.data", file_size(path / "raw.data")});
    const Shape shape{checkpoint.files[0].size_bytes / 4};
    checkpoint.tensors.push_back({"all", DType::f32, shape, {{whole(shape)}}});
    plant_fault(checkpoint);
    return checkpoint;
  }

  void arrange(const Plan& plan, const Data& /*options*/, Checkpoint& output) const override {
    std::int64_t end = 0;
    for (const PlannedTensor& tensor : plan.tensors) {
      output.tensors.push_back({tensor.name, tensor.dtype, tensor.shape, {{whole(tensor.shape), 0, end}}});
      end += bytes_of(tensor.dtype, count(tensor.shape));
    }
    output.files.push_back({"raw.data", end});
    plant_fault(output);
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("formats", registry) { registry.add<Raw>("raw"); }
