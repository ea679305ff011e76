// A pickle's opcodes and their arguments, before they mean anything.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardwright::pickle {

struct Token {
  /// The opcode, and the length of its argument if that is stored.
  std::size_t head_bytes = 1;
  /// May reach past the end of the pickle.
  std::uint64_t argument_bytes = 0;
};

/// The token that `rest`, which is not empty, starts with. Nothing if it is of none of protocols 2 to 5.
std::optional<Token> token_at(std::string_view rest);

/// Gives the bytes of a pickle at an offset within it.
using Read = std::function<std::string(std::int64_t offset, std::int64_t size)>;

/// How much of a long pickle is read at a time.
inline constexpr std::int64_t window_bytes = 4 << 20;
/// No opcode needs more in sight to tell the size of its argument.
inline constexpr std::size_t max_global_bytes = 1024;

/// Throws if a pickle has too many bytes, opcodes or tensors. It builds nothing, and holds only a little of the file.
/// In `recalled`, if that is given, it marks the slots of the memo that any opcode takes a value from.
void require_within_limits(const Read& read, std::int64_t size_bytes, std::vector<bool>* recalled);

}  // namespace shardwright::pickle
