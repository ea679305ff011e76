// Builds modules from what their layers declare, and binds their parameters to a checkpoint's tensors.
#pragma once

#include <map>
#include <shardwright/error.hpp>
#include <shardwright/module.hpp>
#include <shardwright/registry.hpp>
#include <string>
#include <vector>

#include "model/declared.hpp"

namespace shardwright {

/// A checkpoint's tensors by name, before anything is known of their dims.
using StoredParameters = std::map<std::string, std::shared_ptr<Parameter>>;

/// By path, how many members each stack has of which only the first is to be built.
using StackSizes = std::map<std::string, std::int64_t>;

/// `names` is one name, or a list of those that checkpoints use: the first that is stored, else the first.
std::string first_stored(const Data& names, const std::function<bool(const std::string&)>& is_stored);

class Assembler {
 public:
  /// With no stored tensors the model is only a config, and its parameters get `dtype`.
  Assembler(const Registry& registry, StoredParameters stored, DType dtype, StackSizes alike = {});

  /// `where` is the place that asked for the module. Missing and misshapen tensors are kept for report(). The layer's
  /// children and parameters whose roles are in `left_out` are not built.
  std::shared_ptr<Module> build(const std::string& path, const std::string& kind, Data attributes, Dims dims,
                                const std::string& where, const std::vector<std::string>& left_out = {});
  /// What build() would be asked for.
  Declared declared(const std::string& path, const std::string& kind, const Data& attributes,
                    const std::string& where) const;

  /// A parameter that no layer holds, called `name` in the module at `path`.
  std::shared_ptr<Parameter> parameter(const std::string& path, const std::string& name, const Shape& shape);

  /// Calls `build_one` for each number below `copies`. The copies to come are taken to be as large as the one being
  /// built, so a model that is past the limit is refused before it is built.
  void repeat(std::int64_t copies, const std::function<void(std::int64_t)>& build_one);

  /// From now on only the first few blocks of a list are built, and the first member of a stack.
  void abridge() { is_abridged_ = true; }

  /// Makes the parameters below two module paths the same, whichever of them the checkpoint stores.
  /// If it stores both, both are kept. Call this before either is built.
  void tie(const std::string& a, const std::string& b);
  /// Lets the module or tensor at `path` use `owner`'s tensors where it has none of its own.
  void share(const std::string& path, const std::string& owner);

  /// Throws, listing the tensors that are missing or of another shape than `expected_by` gives them.
  void report(const std::string& expected_by, const std::string& works) const;

  const Registry& registry() const { return registry_; }
  bool has_weights() const { return has_weights_; }
  /// The stored tensors that no module has taken.
  const StoredParameters& unclaimed() const { return unclaimed_; }
  bool stores_below(const std::string& path) const;
  /// Whether there is a tensor at `path` or below it, taken or not.
  bool stores(const std::string& path) const;
  /// The sizes of the unclaimed tensor at `path`, or null.
  Data shape_at(const std::string& path) const;
  /// An assembler with copies of the unclaimed tensors below `path`, to try a layer on.
  Assembler below(const std::string& path) const;

 private:
  class Declarer;
  struct Repeat {
    std::int64_t layers_before = 0;
    std::int64_t copies_to_come = 0;
  };

  /// A shipped layer's children are shipped ones, whatever a user has registered under their names.
  std::string meant_by(const std::string& kind, const std::string& parent) const;
  /// While an exception from the layer is being handled.
  Error cannot_build(const std::string& path, const std::string& kind, const std::string& where) const;
  /// As repeat(), for a layer's stack.
  void repeat_member(const std::string& path, std::int64_t copies, const std::function<void(std::int64_t)>& build_one);
  void count_layer(const std::string& where);
  std::shared_ptr<Parameter> claim(const std::string& module, const std::string& name);
  /// Gives `stored` its dims; if it is null, makes the parameter. `names` are the dims', for messages.
  std::shared_ptr<Parameter> bind(std::shared_ptr<Parameter> stored, const std::string& path, std::vector<Dim> dims,
                                  const std::vector<std::string>& names);

  const Registry& registry_;
  StoredParameters unclaimed_;
  StoredParameters claimed_;
  bool has_weights_;
  bool is_abridged_ = false;
  DType dtype_;
  StackSizes alike_;
  std::multimap<std::string, std::string> ties_;
  std::vector<std::string> missing_;
  std::vector<std::string> misshapen_;
  std::vector<Repeat> repeats_;
  int depth_ = 0;
  std::int64_t layers_ = 0;
};

}  // namespace shardwright
