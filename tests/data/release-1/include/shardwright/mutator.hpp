// A walk over the module tree that may replace what it visits.
#pragma once

#include <memory>
#include <shardwright/extension.hpp>
#include <shardwright/module.hpp>
#include <string>

namespace shardwright {

/// Walks depth first, in insertion order. What a hook returns takes the node's place and is not visited.
/// The default hooks recurse; an override that does not call visit_children() prunes the subtree.
/// A tied node is visited once, under its first path, and its replacement goes to every place that held it.
class SHARDWRIGHT_API Mutator {
 public:
  Mutator();
  virtual ~Mutator();
  Mutator(const Mutator&) = delete;
  Mutator& operator=(const Mutator&) = delete;

  /// Walks `root`, whose path is `name` (which may be empty), and returns it or its replacement.
  NodePtr apply(const std::string& name, const NodePtr& root);

 protected:
  virtual NodePtr visit_module(const std::string& path, const std::shared_ptr<Module>& node);
  virtual NodePtr visit_parameter(const std::string& path, const std::shared_ptr<Parameter>& node);
  virtual NodePtr visit_effect(const std::string& path, const std::shared_ptr<Effect>& node);
  virtual NodePtr visit_module_list(const std::string& path, const std::shared_ptr<ModuleList>& node);
  virtual NodePtr visit_module_dict(const std::string& path, const std::shared_ptr<ModuleDict>& node);
  virtual NodePtr visit_parameter_list(const std::string& path, const std::shared_ptr<ParameterList>& node);
  virtual NodePtr visit_parameter_dict(const std::string& path, const std::shared_ptr<ParameterDict>& node);

  /// Visits each child, puts the results in their places, and returns `branch`.
  NodePtr visit_children(const std::string& path, const std::shared_ptr<Branch>& branch);

 private:
  struct Walk;
  std::unique_ptr<Walk> walk_;
};

/// What a job file's `[[mutator]]` selects by name. The entry's other keys are the options.
class SHARDWRIGHT_API MutatorFactory : public Extension {
 public:
  static constexpr std::string_view category = "mutator";

  ~MutatorFactory() override;
  virtual std::unique_ptr<Mutator> create(const Data& options) const = 0;
};

}  // namespace shardwright
