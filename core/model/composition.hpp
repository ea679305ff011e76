// What a family says that a block consists of, or makes of a layer: its steps and what they call.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "model/expression.hpp"

namespace shardwright {

/// Set beside steps in a resolved description: whether a shipped file wrote them.
inline constexpr const char* shipped_steps_key = "shardwright.shipped";

/// The keys that a block has, and with which a module's entry composes its layer anew.
const std::vector<std::string>& composition_keys();

/// Parsed once for all the modules that follow it.
class Composition {
 public:
  /// `entries` has only composition keys. Without `inputs` and `outputs`, x goes in and y comes out.
  explicit Composition(Data entries);

  bool is_parameter(const std::string& role) const { return description["parameters"].has(role); }
  const Data& entry(const std::string& role) const {
    return description[is_parameter(role) ? "parameters" : "modules"][role];
  }

  /// The paths that the first module to run may have, of those whose roles are not among `skipped`.
  std::vector<std::string> first_paths(const std::vector<std::string>& skipped = {}) const;

  Data description;
  std::shared_ptr<std::vector<Step>> steps = std::make_shared<std::vector<Step>>();
  /// Each is a name, or a choice among names.
  std::vector<Expression> inputs;
  std::vector<Expression> outputs;
  /// Of its modules and bare parameters: in running order, which pipeline stages follow, then those that no step uses.
  std::vector<std::string> roles;
  /// The names that the steps use and do not set, and whether each is needed whichever way their choices go.
  std::map<std::string, bool> constants;

 private:
  void add_steps(const Data& texts, const Data& replacements);
  void note_uses(const Expression& expression, bool is_needed);
  void add_role(const std::string& role);
};

}  // namespace shardwright
