// The module tree: modules, parameters and effects, and lists and dicts of them, each with a dotted path.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <shardwright/data.hpp>
#include <shardwright/dim.hpp>
#include <shardwright/dtype.hpp>
#include <shardwright/source.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace shardwright {

/// One node in two places is a tie.
class SHARDWRIGHT_API Node {
 public:
  virtual ~Node();
};
using NodePtr = std::shared_ptr<Node>;

class Encoded;
struct FamilySteps;
struct InMemory;

class SHARDWRIGHT_API Parameter final : public Node {
 public:
  ~Parameter() override;
  Shape shape() const;

  /// Its name in a checkpoint. If empty, its first path in the tree serves.
  std::string name;
  DType dtype = DType::f32;
  /// In stored order.
  std::vector<Dim> dims;
  /// Yields elements of `dtype`. Null if the model is only a config.
  std::shared_ptr<const Source> source;
  /// Not null if it is stored quantised. Its source then decodes it, and cannot be replaced.
  std::shared_ptr<const Encoded> encoded;
  /// A cast passes it over, since rounding it changes what the model does: a routing bias, rotary frequencies.
  bool keeps_precision = false;
  /// While an adapter is joined, and if its library holds it under another name or in another shape (view.hpp).
  std::shared_ptr<const InMemory> in_memory;
};

/// A parameter like `parameter` whose values are converted, between f32, bf16 and f16, as they are read.
SHARDWRIGHT_API std::shared_ptr<Parameter> cast(const Parameter& parameter, DType dtype);

/// State that outlives one forward pass, such as a KV cache or a recurrent layer's.
class SHARDWRIGHT_API Effect final : public Node {
 public:
  explicit Effect(std::string effect_kind) : kind(std::move(effect_kind)) {}
  ~Effect() override;

  std::string kind;
  /// For one sequence. A cache has none: its shape is that of what it remembers.
  std::vector<Dim> dims;
};

/// A node with named children, kept in insertion order.
///
/// A child whose name is in parentheses has no path of its own: the `fc1` in "layer.(mlp)" is at "layer.fc1".
class SHARDWRIGHT_API Branch : public Node {
 public:
  struct Child {
    std::string name;
    NodePtr node;
  };

  ~Branch() override;

  const std::vector<Child>& children() const { return children_; }
  /// Adds a child, or replaces the one of that name where it stands.
  void set(const std::string& name, NodePtr node);
  /// Adds a child named by its position.
  void append(NodePtr node);
  /// The node at a dotted path below this one, or null.
  NodePtr find(std::string_view path) const;

  template <class T>
  std::shared_ptr<T> find_as(std::string_view path) const {
    return std::dynamic_pointer_cast<T>(find(path));
  }

 private:
  std::size_t position_of(std::string_view name) const;

  std::vector<Child> children_;
  std::map<std::string, std::size_t, std::less<>> positions_;
  bool has_pathless_ = false;
};

class SHARDWRIGHT_API Module final : public Branch {
 public:
  /// Something that the module's layer declared.
  struct Role {
    /// Below the module, in the checkpoint's names: the role "q" may be at "q_proj".
    std::string path;
    /// What the layer calls a parameter's or a state's dims. Two modules that share a tensor may differ in this.
    std::vector<std::string> dims{};
    /// If not 0, the role is a stack of this many modules, named by their numbers. Its one dim counts them.
    std::int64_t copies = 0;
    /// Of a child that a family added to a layer: the role whose mode it takes.
    std::string like{};
  };

  explicit Module(std::string layer_kind = {}) : kind(std::move(layer_kind)) {}
  ~Module() override;

  /// The parameter, child or effect that its layer calls `role`, or null.
  NodePtr by_role(const std::string& role) const;

  /// A registered layer kind. Empty for a module that only holds others, or that nothing describes.
  std::string kind;
  /// A layer's settings; or the values of the config that a family's steps use.
  Data attributes;
  /// Not null if its family says what it computes: for a block, or in place of a layer's forward pass.
  std::shared_ptr<const FamilySteps> steps;
  std::map<std::string, Role> roles;
  /// The roles of children that run on its input, and whose results are added to its own. Their parameters' dims
  /// are cut as its own of the same names are.
  std::vector<std::string> addends;
  /// Pipeline stages are cut between blocks.
  bool is_block = false;
};

// clang-format off
class SHARDWRIGHT_API ModuleList final : public Branch { public: ~ModuleList() override; };
class SHARDWRIGHT_API ModuleDict final : public Branch { public: ~ModuleDict() override; };
class SHARDWRIGHT_API ParameterList final : public Branch { public: ~ParameterList() override; };
class SHARDWRIGHT_API ParameterDict final : public Branch { public: ~ParameterDict() override; };
// clang-format on

/// Visits every path below `branch`, which is at `path`, parents first. Unlike a Mutator, it meets a tied node at each
/// of its paths. Returning false skips what is below a node.
SHARDWRIGHT_API void walk(const std::string& path, const Branch& branch,
                          const std::function<bool(const std::string&, const NodePtr&)>& visit);

/// "a" and "b" give "a.b", and so do "a.(c)" and "b"; an empty parent adds no dot.
SHARDWRIGHT_API std::string join_path(std::string_view parent, std::string_view name);

/// Whether a dotted path fits a pattern in which `*` is one name, or part of one, and `**` is many.
SHARDWRIGHT_API bool path_matches(std::string_view pattern, std::string_view path);

}  // namespace shardwright
