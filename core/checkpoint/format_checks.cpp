#include "checkpoint/format_checks.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <shardwright/checked.hpp>
#include <tuple>

#include "transfer/coverage.hpp"

namespace shardwright {
namespace {

void require_of(const std::string& tensor, bool is_so, std::string_view otherwise) {
  if (!is_so) throw Error(fmt::format("{} {}", tensor, otherwise));
}

bool is_region_of(const Shape& shape, const Region& region) {
  for (std::size_t d = 0; d < region.size() && region.size() == shape.size(); ++d) {
    std::int64_t end = 0;
    for (const Range& range : region[d]) {
      if (range.begin < 0 || range.end < range.begin) return false;
      end = std::max(end, range.end);
    }
    if (end > shape[d]) return false;
  }
  return region.size() == shape.size();
}

}  // namespace

void require_sound_pieces(const Checkpoint& checkpoint) {
  for (const auto& [name, dtype, shape, pieces] : checkpoint.tensors) {
    for (const Piece& piece : pieces) {
      require_of(name, is_region_of(shape, piece.region), "has a piece that is no region of it");
      require_of(name, piece.strides.empty() || piece.strides.size() == shape.size(), "has strides for other dims");
      if (piece.literal.empty()) {
        require_of(name, piece.file < checkpoint.files.size() && piece.offset_bytes >= 0, "has a piece in no file");
      } else {
        require_of(name, std::ssize(piece.literal) == bytes_of(dtype, count(piece.region)),
                   "has a literal of another size than its piece");
      }
    }
  }
}

void require_sound_arrangement(const Plan& plan, const Checkpoint& output) {
  require_sound_pieces(output);
  if (output.tensors.size() != plan.tensors.size())
    throw Error(fmt::format("it arranged {} of {} tensors", output.tensors.size(), plan.tensors.size()));
  // The file, the first byte, the end, and the tensor.
  std::vector<std::tuple<std::size_t, std::int64_t, std::int64_t, std::size_t>> places;
  for (std::size_t t = 0; t < plan.tensors.size(); ++t) {
    const PlannedTensor& planned = plan.tensors[t];
    const auto& [name, dtype, shape, pieces] = output.tensors[t];
    require_of(planned.name, name == planned.name && dtype == planned.dtype && shape == planned.shape,
               "is not arranged as planned: in its turn, with its dtype and shape");
    require_of(name, !coverage_of(output.tensors[t]).gap, "has elements that are in no piece");
    for (const Piece& piece : pieces) {
      require_of(name, piece.strides.empty() && piece.literal.empty(), "has a piece that is not dense bytes of a file");
      const std::int64_t end = checked_add(piece.offset_bytes, bytes_of(dtype, count(piece.region)));
      require_of(name, end <= output.files[piece.file].size_bytes, "goes past the end of its file");
      if (end > piece.offset_bytes) places.emplace_back(piece.file, piece.offset_bytes, end, t);
    }
  }
  std::ranges::sort(places);
  for (std::size_t p = 1; p < places.size(); ++p) {
    const auto& [file, begin, end, tensor] = places[p];
    require_of(plan.tensors[tensor].name, file != std::get<0>(places[p - 1]) || begin >= std::get<2>(places[p - 1]),
               "lies on the bytes of another piece");
  }
}

}  // namespace shardwright
