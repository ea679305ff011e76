// From what the readers know of a packing to how it is written, or to why it cannot be.
#pragma once

#include <shardwright/encoding.hpp>
#include <string>

#include "packer.hpp"

namespace shardwright::encodings {

struct Writing {
  Recipe recipe;
  /// Empty if the recipe holds.
  std::string obstacle{};
};

/// For a packing that has a Form. `usual` is followed wherever it has a way to make such scales.
Writing writing_of_form(const Packing& packing, Quantiser usual);
/// For GPTQ's and AWQ's words.
Writing writing_of_words(const Packing& packing, const Data& config);
/// Such a packing, with its rounding.
std::optional<Packing> writable_words(std::optional<Packing> packing, const Data& config);

/// Nothing if there is an obstacle.
std::optional<Rounding> rounding_of(const Packing& packing, const Writing& writing);
/// Throws the obstacle.
Packer packer_of(const Packing& packing, const Writing& writing);

}  // namespace shardwright::encodings
