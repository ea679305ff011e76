#include "transfer/file_order.hpp"

#include <algorithm>
#include <queue>

namespace shardwright {

std::vector<std::size_t> in_file_order(const Checkpoint& output) {
  const std::size_t tensors = output.tensors.size();
  struct Slot {
    std::int64_t offset_bytes;
    std::size_t tensor;
    auto operator<=>(const Slot&) const = default;
  };
  std::vector<std::vector<Slot>> files(output.files.size());
  // For each tensor, in how many files another must be written before it.
  std::vector<std::size_t> waits(tensors);
  for (std::size_t t = 0; t < tensors; ++t) {
    for (const Piece& piece : output.tensors[t].pieces) {
      std::vector<Slot>& slots = files[piece.file];
      if (!slots.empty() && slots.back().tensor == t) continue;
      slots.push_back({piece.offset_bytes, t});
      ++waits[t];
    }
  }
  std::vector<std::size_t> order;
  std::vector<bool> is_placed(tensors);
  std::vector<std::size_t> heads(files.size());
  // By the file that it was last awaited in.
  using Ready = std::pair<std::size_t, std::size_t>;
  std::priority_queue<Ready, std::vector<Ready>, std::greater<>> ready;
  const auto reach = [&](std::size_t f) {
    while (heads[f] < files[f].size() && is_placed[files[f][heads[f]].tensor]) ++heads[f];
    if (heads[f] < files[f].size() && --waits[files[f][heads[f]].tensor] == 0)
      ready.emplace(f, files[f][heads[f]].tensor);
  };
  for (std::size_t f = 0; f < files.size(); ++f) {
    std::ranges::sort(files[f]);
    reach(f);
  }
  for (std::size_t unfinished = 0; unfinished < files.size();) {
    if (heads[unfinished] == files[unfinished].size()) {
      ++unfinished;
      continue;
    }
    // If the files disagree, the first has its way.
    const std::size_t t = ready.empty() ? files[unfinished][heads[unfinished]].tensor : ready.top().second;
    if (!ready.empty()) ready.pop();
    is_placed[t] = true;
    order.push_back(t);
    for (const Piece& piece : output.tensors[t].pieces) {
      const std::size_t f = piece.file;
      if (heads[f] < files[f].size() && files[f][heads[f]].tensor == t) reach(f);
    }
  }
  for (std::size_t t = 0; t < tensors; ++t) {
    if (!is_placed[t]) order.push_back(t);
  }
  return order;
}

}  // namespace shardwright
