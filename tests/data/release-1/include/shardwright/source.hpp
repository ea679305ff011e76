// A tensor's values, read on demand. Casting or otherwise changing weights means wrapping their source.
#pragma once

#include <cstddef>
#include <shardwright/region.hpp>
#include <span>
#include <string>
#include <vector>

namespace shardwright {

class SHARDWRIGHT_API Source {
 public:
  virtual ~Source();

  /// Fills `out` with the region's elements, row-major. Called from several threads at once.
  virtual void read(const Region& region, std::span<std::byte> out) const = 0;

  /// What the user should hear about the values read so far, such as overflows. A wrapper passes on the
  /// remarks of what it wraps.
  virtual std::vector<std::string> remarks() const;
};

}  // namespace shardwright
