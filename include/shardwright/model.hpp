// A model: a module tree, and what its family says of it. It says nothing of ranks, so one model serves many plans.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <shardwright/module.hpp>
#include <shardwright/registry.hpp>
#include <string>
#include <vector>

namespace shardwright {

/// A tensor that the model is run on.
struct SHARDWRIGHT_API ModelInput {
  /// In `shape`, these stand for the sizes that each run chooses.
  static constexpr std::int64_t batch = -1;
  static constexpr std::int64_t sequence = -2;

  std::string name;
  /// i64 for ids, or f32.
  DType dtype = DType::i64;
  Shape shape{batch, sequence};
  /// Ids stay below this.
  std::optional<std::int64_t> vocab{};
  /// Of the sequence.
  std::optional<std::int64_t> max_length{};
  /// If there is one, the input may be left out, and every element is then this.
  std::optional<double> fill{};

  Shape shape_for(std::int64_t batch_size, std::int64_t length) const;
};

struct Model {
  std::shared_ptr<Module> root;
  /// Empty if there is none.
  std::string family{};
  /// In the order that the family's steps take them. Empty if nothing says how to run it.
  std::vector<ModelInput> inputs{};

  /// The tensors that neither the family nor a job's rule describes.
  std::set<std::string> undescribed{};
  /// An adapter's tensors, which lie in the tree under other paths than their names.
  std::set<std::string> added{};
  /// If the checkpoint is an adapter, its base's weights: they are run, but not written.
  std::set<std::string> borrowed{};

  /// What the config asks for and the family's steps do not compute.
  std::vector<std::string> unsupported{};
  /// Patterns of the tensors that no step needs to read: always, or if they are all zeros.
  std::vector<std::string> leftovers{};
  std::vector<std::string> leftovers_if_zero{};
  /// The paths of the lists that may hold more blocks than are run.
  std::vector<std::string> spare_lists{};
  /// If the family was not written for the config's type of model: that type as JSON, and the keys that it ignores.
  std::optional<std::string> foreign_type{};
  std::vector<std::string> unread_keys{};
};

/// Runs a job's `[[mutator]]` entries in order. A parameter that is left without a name gets its first path.
SHARDWRIGHT_API void mutate(Model& model, const Registry& registry, const Data& mutators);

/// The paths of the blocks, in running order.
SHARDWRIGHT_API std::vector<std::string> blocks_of(const Model& model);

/// What a checkpoint of the model holds, in the order of any plan's tensors: a tied tensor once, and a quantised weight
/// as its packed tensors.
SHARDWRIGHT_API std::vector<std::shared_ptr<const Parameter>> tensors_of(const Model& model);

}  // namespace shardwright
