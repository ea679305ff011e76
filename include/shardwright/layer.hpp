// A module kind: what it holds and what it computes. Its patterns say how that may be cut.
#pragma once

#include <functional>
#include <map>
#include <shardwright/data.hpp>
#include <shardwright/dim.hpp>
#include <shardwright/example.hpp>
#include <shardwright/extension.hpp>
#include <shardwright/graph.hpp>
#include <string>
#include <vector>

namespace shardwright {

/// Dims by name.
using Dims = std::map<std::string, Dim>;

/// Receives what one module holds. Each thing has a role, by which patterns refer to it. Its name in the
/// checkpoint is the role too, unless the module's `names` attribute gives another.
class SHARDWRIGHT_API Declaration {
 public:
  /// Defines a dim. One that is not defined here comes from the parent, else from the integer attribute of
  /// its name, else from the stored tensor.
  virtual void dim(const std::string& name, Dim dim) = 0;
  /// `dims` names the parameter's dims, in stored order.
  virtual void parameter(const std::string& role, const std::vector<std::string>& dims) = 0;
  /// Says of a parameter that is already declared that rounding it changes what the model does, so a cast passes it
  /// over.
  virtual void keep_precision(const std::string& role) = 0;
  /// A module of another kind. Handing it dims is how all children come to share one cut.
  virtual void child(const std::string& role, const std::string& kind, Data attributes, Dims dims) = 0;
  /// As many modules of one kind as the dim `dim` is long, named by their numbers. A pattern deals them out by cutting
  /// that dim. Calling the role runs module i on row i of the input's first dim.
  virtual void stack(const std::string& role, const std::string& dim, const std::string& kind, Data attributes) = 0;
  /// Floats of a fixed shape for each sequence, which Graph::state() reads and Graph::update() replaces at each step of
  /// decoding. Each of its dims is cut as the layer's parameters are along the dim of that name.
  virtual void state(const std::string& role, const std::vector<std::string>& dims) = 0;
  /// A cache: state with a row for each token, which Graph::remember() fills and which is cut as those rows are.
  virtual void effect(const std::string& role, const std::string& kind) = 0;

 protected:
  ~Declaration() = default;
};

class SHARDWRIGHT_API Layer : public Extension {
 public:
  static constexpr std::string_view category = "layer";

  /// Is given the arguments of a call in a family's steps: the tensors, and those written `key = value`.
  using StepFunction =
      std::function<std::vector<Value>(Graph&, const std::vector<Value>& inputs, const Data& keywords)>;

  ~Layer() override;

  /// The attributes that a family file or a rule may set. Any other is an error.
  virtual std::vector<std::string> attributes() const = 0;
  virtual void declare(const Data& attributes, Declaration& holds) const = 0;
  /// A layer without a forward pass is still planned, split and merged.
  virtual Value forward(Graph& graph, Value input) const;
  /// The pieces of the forward pass, by name. A family may put them together in steps of its own.
  virtual std::map<std::string, StepFunction> functions() const;
  /// For `plugins --test`. By default each dim of its parameters gets a random size, and the input is as wide as the
  /// first parameter's last dim.
  virtual Example example(const Pick& pick) const;
};

}  // namespace shardwright
