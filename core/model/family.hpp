// A family: the description file of one architecture (docs/families.md).
#pragma once

#include <filesystem>
#include <shardwright/extension.hpp>
#include <shardwright/registry.hpp>

#include "model/assembler.hpp"

namespace shardwright {

/// Set in a config that was taken from inside another. transformers leaves out the keys of those that have their
/// defaults.
inline constexpr std::string_view nested_key = "shardwright.nested";

class Family final : public Extension {
 public:
  static constexpr std::string_view category = "family";

  explicit Family(const std::filesystem::path& file);

  /// The `model_type`s of config.json that it describes.
  std::vector<std::string> model_types() const;

  /// The module tree for `config`. A module that the family's steps run has the attributes `inputs`, `outputs`,
  /// `steps` and `constants`, and a role for each module that they call. The root also has `limits` and `unsupported`.
  std::shared_ptr<Module> build(const Data& config, Assembler& assembler) const;

  /// A tree that is good only for its names: it takes a small size for each key that `config` lacks.
  std::shared_ptr<Module> sketch(const Registry& registry, const Data& config) const;

 private:
  /// With all that it extends.
  Data resolved(const Registry& registry, int depth) const;

  std::string name_;
  Data description_;
};

/// The names of the families that claim a `model_type`.
std::vector<std::string> families_for(const Registry& registry, const std::string& model_type);

}  // namespace shardwright
