// The mesh axes that have a fixed meaning.
#pragma once

#include <array>
#include <shardwright/spec.hpp>
#include <string_view>

namespace shardwright {

/// In the order that ranks count over them, the last fastest.
inline constexpr std::array<std::string_view, 6> standard_axes{"pp", "dp", "fsdp", "ep", "cp", "tp"};

/// Whether the axis cuts activations only, and so adds no files.
constexpr bool cuts_no_weights(std::string_view axis) { return axis == "dp" || axis == "cp"; }

/// The spec without the axes for which `drops` holds.
template <class Test>
Spec without_axes(Spec spec, Test drops) {
  for (auto& cuts : spec.dims) {
    for (Cut& cut : cuts) std::erase_if(cut.axes, drops);
    std::erase_if(cuts, [](const Cut& cut) { return cut.axes.empty(); });
  }
  return spec;
}

}  // namespace shardwright
