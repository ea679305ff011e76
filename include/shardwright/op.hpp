// An operation: its sharding rule, and the kernel that each rank runs on its own parts.
#pragma once

#include <optional>
#include <shardwright/example.hpp>
#include <shardwright/extension.hpp>
#include <shardwright/kernel.hpp>
#include <shardwright/signature.hpp>
#include <string>
#include <vector>

namespace shardwright {

enum class Direction : std::uint8_t {
  /// From the operands' specs.
  forward,
  /// From the specs that the results are wanted in.
  reverse,
  /// For the backward pass. The inputs are the saved tensors, and the one output is the incoming gradient.
  gradient,
};

struct Operand {
  Shape shape;
  Spec spec;
  /// Where operands conflict, this one stays as it lies. Weights are pinned.
  bool pinned = false;
};

struct Request {
  Direction direction = Direction::forward;
  const Mesh& mesh;
  const Data& attributes;
  std::vector<Operand> inputs;
  std::vector<Operand> outputs{};
};

/// Specs under which each rank can run the kernel with no communication. For a gradient, the inputs are the saved
/// tensors and then the incoming gradient, and the outputs are the gradients produced.
struct Inference {
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
};

/// What a backward pass reads and writes.
struct Backward {
  /// Numbered through the op's inputs and on through its outputs.
  std::vector<std::size_t> saved;
  /// The inputs that get a gradient.
  std::vector<std::size_t> produced;
  /// The output whose gradient comes in.
  std::size_t incoming = 0;
};

/// What one call of a kernel costs a rank, if no row is empty. The backward pass does twice the work.
struct Cost {
  /// In matrix products. A multiplication and an addition count as two.
  double flops = 0;
  /// Read from memory or written to it.
  double elements = 0;
  /// What a trainer keeps for the backward pass, numbered through the op's inputs and on through its outputs.
  std::vector<std::size_t> kept{};
  /// Elements that a fused kernel never stores and a plain one does, such as attention's scores. Selective
  /// recomputation repeats the ops that have any.
  double scores = 0;
  /// The share of the results' rows that are not empty, if not that of the emptiest operand.
  std::optional<double> fill{};
  /// How far back it looks in a remembered value, in tokens; 0 for all the way.
  std::int64_t window = 0;
};

class SHARDWRIGHT_API Op : public Extension {
 public:
  static constexpr std::string_view category = "op";

  /// For most ops one line, as factors() reads it, is the whole rule. The others override signature() and example().
  explicit Op(std::string rule = {});
  ~Op() override;

  virtual void compute(const Kernel& kernel) const = 0;

  /// Throws for shapes or attributes that do not fit.
  virtual Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const;
  /// The factor engine, in all three directions. Override it for what factors cannot say.
  virtual Inference infer(const Request& request) const;
  virtual Example example(const Pick& pick) const;

  /// By default every input is saved and gets a gradient.
  virtual Backward backward(std::size_t inputs) const;
  /// Asked of each input that backward() says is `produced`, for an op whose attributes may spare one. By default true.
  virtual bool reaches(std::size_t input, const Data& attributes) const;
  /// The inputs' shapes, from the saved tensors'. Only an op that saves something other than its inputs overrides this.
  virtual std::vector<Shape> input_shapes(const std::vector<Shape>& saved, const Shape& incoming,
                                          const Data& attributes) const;
  /// The backward kernel. Returns false if the op has none.
  virtual bool gradient(const Kernel& kernel) const;

  /// The arrays have no data. By default it reads and writes each once, and keeps what backward() saves.
  virtual Cost cost(const Kernel& kernel) const;

 private:
  std::string rule_;
};

}  // namespace shardwright
