#include "storage/hash.hpp"

#include <fmt/format.h>
#include <xxhash.h>
#ifdef SHARDWRIGHT_XXH_DISPATCH
#include <xxh_x86dispatch.h>
#endif

#include <charconv>
#include <shardwright/error.hpp>

#include "base/file.hpp"

namespace shardwright {

std::uint64_t hash_block(std::span<const std::byte> block, std::int64_t number) {
  return XXH3_64bits_withSeed(block.data(), block.size(), static_cast<std::uint64_t>(number));
}

std::uint64_t checksum_of(std::string_view bytes) {
  std::uint64_t sum = 0;
  for (std::int64_t at = 0; at < std::ssize(bytes); at += hashed_block_bytes)
    sum += hash_block(bytes_in(bytes.substr(at, hashed_block_bytes)), at / hashed_block_bytes);
  return sum;
}

std::string to_hex(std::uint64_t checksum) {
  std::string digits(16, '0');
  for (auto digit = digits.rbegin(); checksum != 0; checksum /= 16) *digit++ = "0123456789abcdef"[checksum % 16];
  return digits;
}

std::uint64_t from_hex(const Data& text) {
  const std::string& digits = text.as_text();
  std::uint64_t value = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), value, 16);
  if (to_hex(value) != digits) throw Error(fmt::format("{} is not a checksum", text.json()), {.where = text.origin()});
  return value;
}

}  // namespace shardwright
