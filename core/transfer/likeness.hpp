// A mixture has 100,000 tensors, and only a few dozen ways in which they lie in pieces. What depends on nothing else is
// worked out once for each way.
#pragma once

#include <algorithm>
#include <memory>
#include <shardwright/format.hpp>
#include <vector>

namespace shardwright {

/// Tensors are alike if they have the same shape, and their pieces the same regions and strides. It remembers a
/// thousand kinds at most.
template <class Made>
class ByLikeness {
 public:
  /// What `make()` returns, for this tensor or an earlier one like it. Valid until the next call.
  template <class Make>
  const std::shared_ptr<const Made>& of(const StoredTensor& tensor, Make make) {
    kinds_.resize(most_kinds);
    Kind& kind = kinds_[hash_of(tensor) % most_kinds];
    const auto is_like = [](const Piece& a, const Piece& b) { return a.region == b.region && a.strides == b.strides; };
    if (!kind.made || kind.shape != tensor.shape || !std::ranges::equal(kind.pieces, tensor.pieces, is_like))
      kind = {std::make_shared<const Made>(make()), tensor.shape, tensor.pieces};
    return kind.made;
  }

 private:
  struct Kind {
    std::shared_ptr<const Made> made;
    Shape shape;
    std::vector<Piece> pieces;
  };

  /// A prime.
  static constexpr std::size_t most_kinds = 1021;

  static std::uint64_t hash_of(const StoredTensor& tensor) {
    std::uint64_t hash = tensor.pieces.size();
    const auto add = [&](std::int64_t number) { hash = hash * 1'000'003 + static_cast<std::uint64_t>(number); };
    std::ranges::for_each(tensor.shape, add);
    if (tensor.pieces.empty()) return hash;
    for (const Ranges& ranges : tensor.pieces.back().region) add(ranges.empty() ? -1 : ranges.front().begin);
    std::ranges::for_each(tensor.pieces.back().strides, add);
    return hash;
  }

  std::vector<Kind> kinds_;
};

}  // namespace shardwright
