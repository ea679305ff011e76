// What the ranks run: ops, and the collectives that their rules made necessary. One list serves all ranks.
#pragma once

#include <map>
#include <shardwright/model.hpp>
#include <shardwright/op.hpp>
#include <shardwright/plan.hpp>
#include <shardwright/registry.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace shardwright {

struct ValueType {
  Shape shape;
  DType dtype = DType::f32;
  Spec spec{};
  /// Only this pipeline stage's ranks hold it.
  std::int64_t stage = 0;

  bool operator==(const ValueType&) const = default;
};

/// Each runs within groups: the ranks that differ only along its axes. The specs of its input and its output say
/// what each rank gives and gets, and those parts may differ in size.
enum class Collective : std::uint8_t {
  /// Each rank keeps a part of what it has. Nothing is sent.
  slice,
  all_reduce,
  reduce_scatter,
  all_gather,
  all_to_all,
  /// To the same rank of another pipeline stage.
  send,
  /// What none of the others expresses. Each rank receives just what it wants and lacks.
  copy,
};

SHARDWRIGHT_API std::string_view name_of(Collective collective);

struct Instruction {
  enum class Kind : std::uint8_t {
    /// Takes the program's input `name`.
    input,
    /// `attributes` is the one number that fills it, or the list of its elements.
    constant,
    /// Reads the weight `name`.
    load,
    /// Runs the registered op `name`.
    op,
    collective,
    /// Yields the state `name` as the step before left it: zeros at the first.
    read_state,
    /// Leaves its input in the state `name`, for the next step.
    write_state,
    /// Writes its input's rows into the cache `name`, at their positions, and yields all of that.
    remember,
    /// Marks its input as the output of the module `path`.
    probe,
  };

  Kind kind;
  /// Of the module that it belongs to.
  std::string path{};
  /// Numbers of the program's values.
  std::vector<std::size_t> inputs{};
  std::vector<std::size_t> outputs{};
  std::string name{};
  Data attributes{};

  // The rest is for collectives.
  Collective collective = Collective::slice;
  std::vector<std::string> axes{};
  /// No op asked for it: it lays a value out as activations lie between modules.
  bool is_between_modules = false;

  bool operator==(const Instruction&) const = default;
};

/// A plain value. It names its ops and weights, and points at nothing.
struct Program {
  struct Weight {
    /// As it is stored. It is loaded as f32.
    DType dtype = DType::f32;
    Shape shape;
    /// As planned, with the axes of size 1.
    Spec spec;
    /// If it stands for a stack of tensors, their names. Its first dim counts them.
    std::vector<std::string> members{};

    bool operator==(const Weight&) const = default;
  };

  /// What a layer keeps from one step of decoding to the next. Its first dim is the batch.
  struct State {
    ValueType type;
    /// Dim 1 has a row for each token that there is room for. Other states have one size at any length.
    bool is_cache = false;

    bool operator==(const State&) const = default;
  };

  Mesh mesh;
  std::vector<ValueType> values{};
  /// Each value is made once, before it is used.
  std::vector<Instruction> instructions{};
  std::vector<std::pair<std::string, std::size_t>> outputs{};
  std::map<std::string, Weight> weights{};
  /// By path. Empty unless the program was traced for decoding.
  std::map<std::string, State> states{};

  bool operator==(const Program&) const = default;
};

struct ProgramInput {
  std::string name;
  Shape shape;
  DType dtype = DType::i64;
};

struct TraceOptions {
  /// The module to run. Empty for the whole model.
  std::string path{};
  std::vector<ProgramInput> inputs{};
  /// Between blocks, cut the sequence over tp.
  bool sequence_parallel = false;
  /// Marks each module's output, for comparing two programs.
  bool probes = false;
  /// For decoding: how many tokens caches have room for. With 0, no state is kept.
  std::int64_t capacity = 0;
  /// Those of the program that ran the prompt, which must go on lying as they do.
  std::map<std::string, Program::State> states{};
};

/// Runs each layer's forward pass and the family's steps on shapes and specs alone, and adds the collectives that the
/// ops' rules need. `plan` is any of the model's.
SHARDWRIGHT_API Program trace(const Registry& registry, const Model& model, const Plan& plan,
                              const TraceOptions& options);

/// Data::json() gives the text, and parse_json() reads that.
SHARDWRIGHT_API Data to_data(const Program& program);
/// Throws unless it is a program that can run: each op is registered and finds its operands as its rule wants them,
/// and each collective does what its name says.
SHARDWRIGHT_API Program program_from(const Registry& registry, const Data& data);

/// What an op says that it costs one rank.
SHARDWRIGHT_API Cost cost_on(const Registry& registry, const Program& program, const Instruction& op,
                             std::int64_t rank);

/// What one collective sends.
struct Communication {
  /// Its number in the program.
  std::size_t instruction = 0;
  /// Elements in the buffer of the group's first rank: the larger of what it gives and what it gets.
  std::int64_t elements = 0;
  /// The share of the elements that lie in rows which are not empty, and so need to be sent.
  double fill = 1;
  /// The weight that is sent; empty for an activation.
  std::string weight{};
};

/// Every collective but the slices, in running order.
SHARDWRIGHT_API std::vector<Communication> communications_of(const Registry& registry, const Program& program);

/// The op and the operand behind a collective.
struct Reason {
  /// The op's name, or `remember` or `update` for a write to a layer's state.
  std::string op;
  /// Of the module that runs it.
  std::string path;
  std::size_t operand = 0;
  /// What that operand is: the name of a weight, an input or a state, or "the result of OP".
  std::string tensor{};
  /// The op does not need the collective: the operand's cut leaves its result in a form that cannot leave the module.
  bool is_for_result = false;
};

SHARDWRIGHT_API Reason reason_for(const Program& program, std::size_t collective);

}  // namespace shardwright
