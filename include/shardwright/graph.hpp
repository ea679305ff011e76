// Where a layer writes its forward pass. It sees whole tensors: the host cuts them and adds the collectives.
#pragma once

#include <cstddef>
#include <shardwright/data.hpp>
#include <shardwright/region.hpp>
#include <string>
#include <vector>

namespace shardwright {

/// A tensor in the graph. Activations are [batch, sequence, ...].
struct Value {
  std::size_t id = 0;
};

/// Roles are those that the layer declared.
class SHARDWRIGHT_API Graph {
 public:
  virtual const Data& attributes() const = 0;
  virtual bool has(const std::string& role) const = 0;
  virtual Shape shape(Value value) const = 0;
  /// All the module's inputs, for a layer that takes more than one.
  virtual const std::vector<Value>& inputs() const = 0;

  virtual Value parameter(const std::string& role) = 0;
  /// A parameter whose first dim pairs with the input's: dims of size 1 follow it, up to the input's number of dims.
  virtual Value stacked_parameter(const std::string& role) = 0;
  /// Runs a child module.
  virtual Value call(const std::string& role, const std::vector<Value>& inputs) = 0;
  /// Runs a registered op, and returns all its results.
  virtual std::vector<Value> ops(const std::string& name, const std::vector<Value>& inputs, const Data& attributes) = 0;
  /// A tensor with these elements, in row-major order. One number fills it.
  virtual Value constant(const std::vector<double>& numbers, const Shape& shape) = 0;

  /// A state as the step before left it, as [batch, its dims...]. It is zeros at the start of a sequence.
  virtual Value state(const std::string& role) = 0;
  /// Gives a state that has been read the value that the next step will read.
  virtual void update(const std::string& role, Value value) = 0;
  /// Keeps a value in a cache while decoding. The result has the rows of every token so far, at their positions,
  /// and zeros for those to come. When nothing is generated it is the value itself.
  virtual Value remember(const std::string& role, Value value) = 0;

  /// A scalar, which broadcasts.
  Value constant(double number) { return constant({number}, {}); }
  /// An op's first result.
  Value op(const std::string& name, const std::vector<Value>& inputs, const Data& attributes = {}) {
    return ops(name, inputs, attributes).front();
  }

 protected:
  ~Graph() = default;
};

}  // namespace shardwright
