// The mutator that puts a spec on every parameter that a layer declared.
#pragma once

#include <map>
#include <set>
#include <shardwright/mutator.hpp>

#include "plan/choices.hpp"

namespace shardwright {

class ApplyPatterns final : public Mutator {
 public:
  ApplyPatterns(const Registry& registry, const Choices& choices, const Mesh& mesh);

  /// The rules that have matched no module.
  std::vector<const Rule*> idle_rules() const;
  /// The mesh axes that the chosen patterns use.
  const std::set<std::string>& axes() const { return axes_; }

 private:
  /// What a module's mode comes from. The strongest that applies wins.
  enum class Strength : std::uint8_t { own_default, parent_default, kind, parent, rule };
  /// The mesh axes that stand for those that a pattern names.
  using AxisMap = std::map<std::string, std::vector<std::string>>;
  struct Decision {
    Choice choice{};
    Strength strength = Strength::own_default;
    /// The parent's, which holds unless the choice has axes of its own.
    AxisMap inherited{};
  };
  struct Owner {
    std::string path;
    Strength strength;
  };

  NodePtr visit_module(const std::string& path, const std::shared_ptr<Module>& node) override;

  Decision decide(const std::string& path, const Module& module);
  void place(const std::string& path, Module& module, const Decision& decision);
  void assign(const std::string& path, Parameter& parameter, Spec spec, const Decision& decision);
  void hand_down(const std::string& path, const Module& module, const std::string& role, const Placement& placement,
                 Decision decision);
  static AxisMap axis_map(const std::vector<std::string>& own, const Decision& decision);
  std::vector<std::string> mesh_axes(const std::vector<std::string>& named, const AxisMap& map,
                                     const Choice& choice) const;

  const Registry& registry_;
  const Choices& choices_;
  const Mesh& mesh_;
  std::vector<bool> used_;
  std::set<std::string> axes_;
  /// What parents have decided for modules not visited yet, by path.
  std::map<std::string, Decision> handed_down_;
  std::map<const Parameter*, Owner> owners_;
};

}  // namespace shardwright
