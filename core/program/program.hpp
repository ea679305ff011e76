// What the ranks run: ops, with the moves that the rules made necessary. One list serves all ranks.
#pragma once

#include <map>
#include <memory>
#include <shardwright/module.hpp>
#include <shardwright/op.hpp>
#include <string>
#include <vector>

#include "program/redistribution.hpp"

namespace shardwright {

struct ValueType {
  Shape shape;
  DType dtype = DType::f32;
  Spec spec{};
  /// Only this pipeline stage's ranks hold it.
  std::int64_t stage = 0;
};

using Members = std::vector<std::shared_ptr<const Parameter>>;

struct Instruction {
  enum class Kind : std::uint8_t {
    /// Takes the program's input `name`.
    input,
    /// The scalar in `attributes`.
    constant,
    /// Reads `parameter`.
    load,
    op,
    /// To another spec, or to another stage.
    move,
    /// Writes its input into the effect `name`, and yields all of that.
    remember,
    /// Marks its input as the output of the module `path`.
    probe,
  };

  Kind kind;
  /// Of the module that it belongs to.
  std::string path{};
  std::vector<std::size_t> inputs{};
  std::vector<std::size_t> outputs{};
  std::string name{};
  Data attributes{};
  const Op* op = nullptr;
  /// Names the op and its plugin, for errors.
  std::string credit{};
  std::shared_ptr<const Parameter> parameter{};
  /// If `parameter` only stands for a stack of tensors, those. Its first dim counts them.
  Members members{};
};

struct Program {
  Mesh mesh;
  std::vector<ValueType> values;
  std::vector<Instruction> instructions;
  std::vector<std::pair<std::string, std::size_t>> outputs;
  /// How each effect lies, by path.
  std::map<std::string, Spec> effects;
};

/// What an op says that it costs one rank.
Cost cost_on(std::int64_t rank, const Program& program, const Instruction& instruction);

/// One collective of a program.
struct Communication {
  std::string path;
  Collective collective;
  Shape shape;
  /// Elements in the buffer of the group's first rank: the larger of what it gives and what it gets.
  std::int64_t elements = 0;
  /// The weight that is moved; null for an activation.
  const Parameter* parameter = nullptr;
  /// The share of the elements that lie in rows which are not empty, and so need to be sent.
  double fill = 1;
};

std::vector<Communication> communications_of(const Program& program);

}  // namespace shardwright
