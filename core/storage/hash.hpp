// The native checksum of bytes that are all at hand: the sum of XXH3 over 4 KiB blocks, each seeded with its number.
#pragma once

#include <cstddef>
#include <cstdint>
#include <shardwright/data.hpp>
#include <span>
#include <string>
#include <string_view>

namespace shardwright {

inline constexpr std::int64_t hashed_block_bytes = 4096;

std::uint64_t hash_block(std::span<const std::byte> block, std::int64_t number);
std::uint64_t checksum_of(std::string_view bytes);

/// Sixteen digits, so that a header's size does not depend on its checksums.
std::string to_hex(std::uint64_t checksum);
std::uint64_t from_hex(const Data& text);

}  // namespace shardwright
