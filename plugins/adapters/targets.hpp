// A model's tensors under the names and in the shapes that an adapter was trained on, which need not be its files'.
#pragma once

#include <shardwright/view.hpp>

#include "ties.hpp"

namespace shardwright::lora {

struct Target {
  /// One logical tensor: where it is stored, and where it lies in the target.
  struct Piece {
    Place place;
    View stored;
    View held;
  };

  std::string path;
  Shape shape;
  std::vector<Piece> pieces;
  /// Whether it is one stored tensor as that is, and so has one piece.
  bool is_whole = false;

  const Place& place() const { return pieces.front().place; }
  /// The pieces, with each member of a stack by itself. Empty if some are no matrices.
  std::vector<Piece> matrices() const;
};

class Targets {
 public:
  /// By their names in the module.
  using Held = std::map<std::string, Target>;

  explicit Targets(const std::vector<Place>& places);

  /// Throws unless the adapter's `module`, which has that `tensor`, is one module of the model.
  const Held& of(const std::string& module, const std::string& tensor) const;
  /// Whether it may be one that has a tensor of that name.
  bool has(const std::string& module, const std::string& part) const;

 private:
  std::vector<const Held*> modules_for(const std::string& module) const;
  void add_whole(const std::string& path, const Place& place);
  void add_in_memory(const Place& place, const InMemory& in_memory);
  void add_saved(const Place& place, const InMemory::Part& part);
  Target& entry(const std::string& path);

  /// By their paths backwards, so that those with one ending are neighbours.
  std::map<std::string, Held> modules_;
};

}  // namespace shardwright::lora
