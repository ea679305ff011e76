// Planning: a pure function from a model, a mesh and a job's choices to a plan. Any number of threads may plan one
// model.
//
//   const Choices choices = read_choices(registry, settings);
//   const Model model = build_model(registry, config, family, choices);
//   const Plan four = plan(registry, model, Mesh({{"tp", 4}}), choices);
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <shardwright/error.hpp>
#include <shardwright/model.hpp>
#include <shardwright/plan.hpp>
#include <string>
#include <vector>

namespace shardwright {

/// How to cut one module.
struct Choice {
  std::string pattern = Patterns::default_pattern;
  /// Empty for the mode that the module would have had, if the pattern has that; else for the pattern's default.
  std::string mode{};
  /// Empty for the axes that the pattern names.
  std::vector<std::string> axes{};
  /// The sizes, as ratios, of the fused parts of the dim that is cut; empty to leave that to the layer.
  std::vector<std::int64_t> stride{};
  /// The size of a head, or of whatever else must stay on one rank; 0 if there is none.
  std::int64_t unit = 0;
  /// For errors to point at.
  std::string where{};
};

/// By the path of a module that has a kind. A layer that is left out takes the mode that the layer above it gives it,
/// and is otherwise replicated.
using Modes = std::map<std::string, Choice>;

/// One of a job's `[[rule]]` entries.
struct Rule {
  std::string match;
  /// Narrows the match to modules of this kind, and gives the kind to those that nothing describes.
  std::string kind{};
  Choice choice{};
  /// For the modules that it describes.
  Data attributes{};
  /// If not empty, the rule cuts tensors along the dim of this number or name, and chooses no mode.
  std::string dim{};
};

/// How the blocks are shared among the pp × vpp cells of a pipeline.
struct Stages {
  std::int64_t vpp = 1;
  /// The number of blocks in each cell, in running order. Without it they are dealt evenly.
  std::optional<std::vector<std::int64_t>> counts{};
  /// For a schedule that does not loop over the stages, such as a V: each cell's chunk × pp + stage.
  std::vector<std::int64_t> places{};
  std::string where{};
};

/// What a job says about how to cut, apart from the mesh.
struct Choices {
  /// By layer kind. These and the rules pin choices, and the strategy makes the rest.
  std::map<std::string, Choice> patterns{};
  std::vector<Rule> rules{};
  std::string strategy = "default";
  Data strategy_options{};
  Stages stages{};
  /// Specs that win over all else, by name: those that tensors were stored with, or that a naming fixes.
  std::vector<PlannedTensor> given{};
  /// Where the job gave each axis its size, for errors to point at.
  std::map<std::string, std::string> axis_origins{};
};

/// From a job's settings: `patterns`, `rule`, `strategy`, `pipeline` and `mesh`.
SHARDWRIGHT_API Choices read_choices(const Registry& registry, const Data& settings);
/// The job's `mesh`, in which vpp is no axis.
SHARDWRIGHT_API Mesh read_mesh(const Data& settings);

/// A model with no weights, from its config alone.
SHARDWRIGHT_API Model build_model(const Registry& registry, const Data& config, const std::string& family,
                                  const Choices& choices = {});

/// The model and the choices are sound, but this mesh cannot cut it so.
class SHARDWRIGHT_API Infeasible final : public Error {
 public:
  using Error::Error;
  ~Infeasible() override;
};

/// Asks the strategy for the modes, and cuts the model by them and by what the job pins.
SHARDWRIGHT_API Plan plan(const Registry& registry, const Model& model, const Mesh& mesh, const Choices& choices);
/// With these modes instead of the strategy's. It is how a strategy tries a candidate.
SHARDWRIGHT_API Plan plan(const Registry& registry, const Model& model, const Mesh& mesh, const Choices& choices,
                          const Modes& modes);

/// Throws Infeasible as plan() does. Specs name no sizes, so a plan that is given another mesh needs only this.
SHARDWRIGHT_API void require_feasible(const Model& model, const Plan& plan, const Choices& choices);

/// The sizes of `axis` that give every rank an equal share of each block.
SHARDWRIGHT_API Shape even_sizes(const Model& model, const Plan& plan, const std::string& axis);

/// The bytes of weights on each rank of the stored mesh.
SHARDWRIGHT_API std::vector<std::int64_t> bytes_per_rank(const Plan& plan);

/// The blocks of each cell, as in Plan::cells. If `places` has the model end on another stage than the last, empty
/// cells follow, up to one on that stage.
SHARDWRIGHT_API std::vector<std::vector<std::string>> deal_blocks(const std::vector<std::string>& blocks,
                                                                  std::int64_t pp, const Stages& stages);

}  // namespace shardwright
