// Where each of a model's tensors goes on a mesh.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <shardwright/mesh.hpp>
#include <shardwright/module.hpp>
#include <string>
#include <vector>

namespace shardwright {

struct PlannedTensor {
  std::string name;
  DType dtype = DType::f32;
  Shape shape;
  Spec spec;
  /// The pipeline stages that hold it: two for a tied table.
  std::vector<std::int64_t> stages;
  Member member{};

  bool operator==(const PlannedTensor&) const = default;
};

/// Where every tensor goes. It needs no weights and no devices.
struct SHARDWRIGHT_API Plan {
  Mesh mesh;
  /// Empty if no family describes the model.
  std::string family;
  std::vector<PlannedTensor> tensors;
  /// The paths of the blocks in each pipeline cell. Cell k is chunk k / pp of stage k % pp.
  std::vector<std::vector<std::string>> cells;
  /// For each path that shares another's tensor, that tensor's name.
  std::map<std::string, std::string> ties;
  /// Weights that are run but not written as they are: a quantised one, whose packed tensors are among `tensors`, and
  /// those of an adapter's base.
  std::vector<PlannedTensor> unstored{};
  /// What is worth telling the user, such as an uneven cut.
  std::vector<std::string> notes{};

  /// What `rank` holds of a tensor; nothing if the tensor is on other stages, or dealt to other ranks.
  /// Throws for a rank outside the mesh.
  std::optional<Region> region(const PlannedTensor& tensor, std::int64_t rank) const;

  bool operator==(const Plan&) const = default;
};

}  // namespace shardwright
