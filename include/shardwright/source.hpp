// A tensor's values, read on demand. Casting or otherwise changing weights means wrapping their source.
#pragma once

#include <cstddef>
#include <shardwright/region.hpp>
#include <span>
#include <string>
#include <vector>

namespace shardwright {

/// The host's list of the bytes to fetch ahead. A source only passes it on.
class ReadPlan;

class SHARDWRIGHT_API Source {
 public:
  virtual ~Source();

  /// Fills `out` with the region's elements, row-major. Called from several threads at once.
  virtual void read(const Region& region, std::span<std::byte> out) const = 0;
  /// Says that read() will soon be asked for the region. A wrapper calls this on what it wraps, with what it will read
  /// there, and must not read. One that does not is as right, but waits for each read of a distant or cold source.
  virtual void expect(const Region& region, ReadPlan& plan) const;

  /// What the user should hear about the values read so far, such as overflows. A wrapper passes on the
  /// remarks of what it wraps.
  virtual std::vector<std::string> remarks() const;
};

}  // namespace shardwright
