// A family: the description file of one architecture (docs/families.md).
#pragma once

#include <filesystem>
#include <shardwright/extension.hpp>
#include <shardwright/model.hpp>
#include <shardwright/registry.hpp>

#include "model/assembler.hpp"
#include "model/description.hpp"

namespace shardwright {

class Family final : public Extension {
 public:
  static constexpr std::string_view category = "family";

  explicit Family(const std::filesystem::path& file);

  /// The types of model that it describes, as configs name them.
  std::vector<std::string> model_types() const;
  /// For a shipped one: whether that is among them. Only a file whose text has the name in that list is parsed.
  bool describes(const std::string& model_type) const;
  /// Reads the file now, and throws if it is no family.
  void check() const { description_.get(); }

  Model build(const Data& config, Assembler& assembler) const;

  /// A model that is good only for its names: it takes a small size for each key that `config` lacks. Over
  /// copies of `stored`, it has only the first few blocks.
  Model sketch(const Registry& registry, const Data& config, const StoredParameters& stored = {}) const;

  /// With all that it extends, and the conventions.
  Data resolved(const Registry& registry) const;
  /// The same, starting from another description.
  Data laid_over(Data base, const Registry& registry) const;
  /// Whether it is laid over the language model's family in a config of that type.
  bool wraps(const std::string& model_type) const;

 private:
  bool is_shipped(const Registry& registry) const;
  /// Those of the nearest shipped family that has any, among itself and all that it extends.
  std::vector<std::string> shipped_types(const Registry& registry) const;
  /// Adds those that it extends and that are not in `lineage` yet, each after its own parents, and then itself.
  void add_lineage(const Registry& registry, std::vector<const Family*>& lineage, int depth) const;

  std::string name_;
  Description description_;
  mutable std::once_flag scanned_;
  /// The file's text from `model_types` to the end of that list.
  mutable std::string listed_types_;
};

/// As much of the model as can be built over copies of `stored`, whether or not they fit. It has no root if there is no
/// family, or if that cannot read the config.
Model outline(const Registry& registry, const std::string& family, const Data& config, const StoredParameters& stored,
              StackSizes alike = {});

/// The family that wraps a type of model: a user's, else the shipped one of that name. Null if there is none.
const Family* wrapper_for(const Registry& registry, const std::string& model_type);

/// The names of the families that claim a type of model: the user's, or if there are none the shipped ones.
std::vector<std::string> families_for(const Registry& registry, const std::string& model_type);

}  // namespace shardwright
