// What a family says of the whole model, beyond what plugins see in Model.
#pragma once

#include <optional>
#include <shardwright/model.hpp>
#include <string>
#include <vector>

namespace shardwright {

/// An entry of a family's [inputs].
struct InputRule {
  ModelInput input;
  /// The dims that may have any size. The input's shape has their usual ones.
  std::vector<std::size_t> free_dims{};
  /// Steps read it as `model.NAME`, which is null in a run that is not given it.
  bool is_optional = false;
  /// Each step of decoding is given it too, as it came with the prompt.
  bool lasts = false;
  /// The inputs that must come with it.
  std::vector<std::string> needs{};

  /// It stands in for the tokens of this id: `rows` of its first dim for `tokens` of them.
  std::optional<std::int64_t> placeholder{};
  std::int64_t rows = 1;
  std::int64_t tokens = 1;
  /// Each row has the sizes of one item of that input, whose product is the item's count of rows.
  std::string grids_of{};
  /// What each of those sizes is a multiple of.
  Shape multiples{};
  /// It is 1 at the tokens that that input stands in for, and 0 at the others.
  std::string marks{};
};

/// An entry of [assumed_inputs]: a tensor that the model does not take, and the values that a run goes by.
struct AssumedInput {
  std::string name;
  /// The input whose tokens its last dim follows.
  std::string of;
  /// Its value at the first token, and what each further token adds.
  std::int64_t first = 0;
  std::int64_t step = 0;
  /// Tokens of this id are not counted, and have the value before the first.
  std::optional<std::int64_t> padding{};
  /// With one of these inputs, a run goes by other values.
  std::vector<std::string> unless_given{};
};

struct FamilyFacts {
  /// Those of Model::inputs, then the optional ones.
  std::vector<InputRule> inputs{};
  /// Patterns of the inputs that change a result, so that a model which does not take one must refuse it.
  std::vector<std::string> telling_inputs{};
  std::vector<AssumedInput> assumed_inputs{};
  /// The paths of what runs before the language model and feeds it, described or not.
  std::vector<std::string> towers{};
  /// The paths of the multi-token prediction layers.
  std::vector<std::string> predictions{};
  /// If a family would describe the towers and cannot, the reason.
  std::string why_undescribed{};
  /// By layer kind, what a framework's modules keep that a cut changes. The host only hands it on.
  Data live{};

  /// Null if there is no such input.
  const InputRule* input(std::string_view name) const;
  bool is_in_tower(std::string_view path) const;
};

/// Empty for a model that has no family.
const FamilyFacts& facts_of(const Module& root);

}  // namespace shardwright
