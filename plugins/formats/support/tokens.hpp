// A pickle's opcodes and their arguments, before they mean anything.
#pragma once

#include <cstdint>
#include <optional>
#include <shardwright/location.hpp>
#include <shardwright/region.hpp>
#include <string_view>

namespace shardwright::pickle {

struct Token {
  /// The opcode, and the length of its argument if that is stored.
  std::size_t head_bytes = 1;
  /// May reach past the end of the pickle.
  std::uint64_t argument_bytes = 0;
};

/// The token that `rest`, which is not empty, starts with. Nothing if it is of none of protocols 2 to 5.
std::optional<Token> token_at(std::string_view rest);

/// Throws if a pickle has too many bytes, opcodes or tensors. It builds nothing, and holds only a little of the file.
void require_within_limits(const Location& path, Range bytes);

}  // namespace shardwright::pickle
