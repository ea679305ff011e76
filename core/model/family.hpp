// A family: the description file of one architecture (docs/families.md).
#pragma once

#include <filesystem>
#include <shardwright/extension.hpp>
#include <shardwright/registry.hpp>

#include "model/assembler.hpp"

namespace shardwright {

class Family final : public Extension {
 public:
  static constexpr std::string_view category = "family";

  explicit Family(const std::filesystem::path& file);

  /// The `model_type`s of config.json that it describes.
  std::vector<std::string> model_types() const;

  /// The module tree for `config`. A module that the family's steps run has the attributes `inputs`, `outputs`,
  /// `steps` and `constants`, and a role for each module that they call. The root also has `limits`, `unsupported`,
  /// `leftovers`, `leftovers_if_zero` and `spare_blocks`; and for another model type, `borrowed_for` and `unread_keys`.
  std::shared_ptr<Module> build(const Data& config, Assembler& assembler) const;

  /// A tree that is good only for its names: it takes a small size for each key that `config` lacks.
  std::shared_ptr<Module> sketch(const Registry& registry, const Data& config) const;

  /// With all that it extends, and the conventions.
  Data resolved(const Registry& registry, int depth = 0) const;

 private:
  std::string name_;
  Data description_;
};

/// A block's roles in running order, then those that no step calls.
std::vector<std::string> roles_in(const Data& block);

/// As much of the tree as can be built over copies of `stored`, whether or not they fit. Null if there is no family, or
/// if it cannot read the config.
std::shared_ptr<Module> outline(const Registry& registry, const std::string& family, const Data& config,
                                const StoredParameters& stored);

/// The names of the families that claim a `model_type`.
std::vector<std::string> families_for(const Registry& registry, const std::string& model_type);

}  // namespace shardwright
