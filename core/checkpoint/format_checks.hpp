// Holding a format to its interface, before the host reads or writes a byte on its word.
#pragma once

#include <shardwright/format.hpp>

namespace shardwright {

/// Throws unless each piece is a region of its tensor, in a file that is listed.
void require_sound_pieces(const Checkpoint& checkpoint);

/// Also throws unless the output holds all of every planned tensor, densely and in bytes of its own.
void require_sound_arrangement(const Plan& plan, const Checkpoint& output);

}  // namespace shardwright
