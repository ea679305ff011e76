// The files that travel with the weights.
#pragma once

#include <shardwright/format.hpp>

namespace shardwright {

/// Reads a side file, giving each stretch and its offset to `use`. Returns its checksum.
std::uint64_t stream_side_file(const Checkpoint& checkpoint, const SideFile& side,
                               const std::function<void(std::int64_t, std::span<const std::byte>)>& use);

/// What is wrong with a side file whose bytes have `checksum`; empty if nothing is.
std::string side_file_problem(const Checkpoint& checkpoint, const SideFile& side, std::uint64_t checksum);

/// All of a state dict's file. Throws if its checksum fails.
std::string verified_contents(const SideFile& side);

}  // namespace shardwright
