#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/mesh.hpp>
#include <shardwright/text.hpp>

#include "sharding/axes.hpp"

namespace shardwright {
namespace {

constexpr std::size_t max_axes = 32;

}  // namespace

Mesh::Mesh(std::vector<Axis> axes) {
  if (axes.size() > max_axes) throw Error(fmt::format("the mesh has more than {} axes", max_axes));
  // Other axes go just before tp, which stays the fastest.
  std::ranges::stable_sort(axes, {}, [](const Axis& axis) {
    const auto place = std::ranges::find(standard_axes, axis.name) - standard_axes.begin();
    return axis.name == standard_axes.back() ? std::ssize(standard_axes) + 1 : place;
  });
  for (Axis& axis : axes) {
    if (has(axis.name)) throw Error(fmt::format("the mesh has two axes named `{}`", axis.name));
    if (axis.size < 1) throw Error(fmt::format("mesh axis {} = {} must be 1 or more", axis.name, axis.size));
    if (axis.size > max_ranks / ranks()) {
      throw Error(
          fmt::format("with {} = {} the mesh has more than {} ranks", axis.name, axis.size, with_commas(max_ranks)));
    }
    axes_.push_back(std::move(axis));
  }
}

bool Mesh::has(std::string_view axis) const { return std::ranges::find(axes_, axis, &Axis::name) != axes_.end(); }

std::int64_t Mesh::ranks() const {
  std::int64_t product = 1;
  for (const Axis& axis : axes_) product *= axis.size;
  return product;
}

std::int64_t Mesh::size(std::string_view axis) const {
  const auto found = std::ranges::find(axes_, axis, &Axis::name);
  return found == axes_.end() ? 1 : found->size;
}

std::int64_t Mesh::size(const std::vector<std::string>& axes) const {
  std::int64_t product = 1;
  for (const std::string& axis : axes) product *= size(axis);
  return product;
}

std::int64_t Mesh::step(std::string_view axis) const {
  std::int64_t product = 1;
  for (auto later = axes_.rbegin(); later != axes_.rend() && later->name != axis; ++later) product *= later->size;
  return product;
}

std::int64_t Mesh::coordinate(std::int64_t rank, std::string_view axis) const { return rank / step(axis) % size(axis); }

std::int64_t Mesh::neighbour(std::int64_t rank, std::string_view axis, std::int64_t coordinate) const {
  return rank + (coordinate - this->coordinate(rank, axis)) * step(axis);
}

Mesh Mesh::stored() const {
  Mesh mesh = *this;
  std::erase_if(mesh.axes_, [](const Axis& axis) { return cuts_no_weights(axis.name); });
  return mesh;
}

std::int64_t Mesh::stored_rank(std::int64_t rank) const {
  std::int64_t stored = 0;
  for (const Axis& axis : axes_) {
    if (!cuts_no_weights(axis.name)) stored = stored * axis.size + coordinate(rank, axis.name);
  }
  return stored;
}

std::string to_string(const Mesh& mesh) {
  std::vector<std::string> axes;
  for (const Axis& axis : mesh.axes()) {
    if (axis.size > 1) axes.push_back(fmt::format("{} {}", axis.name, axis.size));
  }
  return axes.empty() ? "one rank" : join(axes, " × ");
}

}  // namespace shardwright
