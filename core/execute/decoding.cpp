#include "execute/decoding.hpp"

#include <cstring>
#include <map>
#include <optional>
#include <shardwright/error.hpp>
#include <utility>

#include "transfer/runs.hpp"

namespace shardwright {
namespace {

/// A module's path, and how often it has run before in the same pass.
using Call = std::pair<std::string, int>;

/// Runs one pass, and calls `use` at each module's output of floats.
void for_each_output(Executor& executor, const Program& program, const Inputs& inputs, std::int64_t position,
                     const std::function<void(const Call&, const Instruction&, std::vector<Held>)>& use) {
  std::map<std::string, int> calls;
  executor.start(program, inputs, position);
  while (const Instruction* probe = executor.advance()) {
    if (program.values[probe->inputs[0]].dtype == DType::f32)
      use({probe->path, calls[probe->path]++}, *probe, executor.collect(probe->inputs[0]));
  }
}

/// The passes' results end to end, along whichever dim makes them `shape`. There is none for a module that does not run
/// token by token, such as one that reads a whole cache.
std::optional<HostTensor> joined(const std::vector<HostTensor>& pieces, const Shape& shape) {
  for (std::size_t d = 0; d < shape.size(); ++d) {
    std::int64_t length = 0;
    const auto fits = [&](const HostTensor& piece) {
      Shape own = piece.shape;
      if (own.size() == shape.size()) length += std::exchange(own[d], shape[d]);
      return own == shape;
    };
    if (!std::ranges::all_of(pieces, fits) || length != shape[d]) continue;
    HostTensor all{shape};
    Region place = whole(shape);
    std::int64_t start = 0;
    for (const HostTensor& piece : pieces) {
      place[d] = {{start, start + piece.shape[d]}};
      copy_region(place, all.dtype, place, piece.bytes, whole(shape), all.bytes);
      start += piece.shape[d];
    }
    return all;
  }
  return std::nullopt;
}

/// Gives the other processes what the first has.
void share(std::optional<HostTensor>& tensor, const Shape& shape, ProcessGroup& processes) {
  if (processes.size() == 1) return;
  const std::string bytes = processes.broadcast(
      tensor ? std::string(reinterpret_cast<const char*>(tensor->bytes.data()), tensor->bytes.size()) : std::string());
  if (!bytes.empty()) std::memcpy(tensor.emplace(HostTensor{shape}).bytes.data(), bytes.data(), bytes.size());
}

}  // namespace

Inputs together(Inputs inputs, const Inputs& more) {
  inputs.insert(more.begin(), more.end());
  return inputs;
}

void require_decoder(const Program& program, const Inputs& inputs, const Data& settings) {
  // A classifier may be built on a decoder, but its result has no row for each token.
  const bool has_rows = program.values[program.outputs.front().second].shape.size() >= 3;
  if (!program.states.empty() && inputs.size() == 1 && has_rows) return;
  throw Error("this model cannot generate", {.where = settings["generate"].origin(),
                                             .cause = "it is not a decoder with one input and a cache or a state"});
}

HostTensor tokens_of(const HostTensor& sequences, std::int64_t first, std::int64_t count) {
  Region region = whole(sequences.shape);
  region[1] = {{first, first + count}};
  HostTensor tokens{shape_of(region), sequences.dtype};
  copy_region(region, tokens.dtype, whole(sequences.shape), sequences.bytes, region, tokens.bytes);
  return tokens;
}

std::vector<ModuleComparison> compare_decoding(Executor& executor, const Tracing& trace, TraceOptions options,
                                               const HostTensor& sequences, std::int64_t prompt,
                                               const Tolerance& tolerance, const PromptExtras& extras) {
  const std::string name = options.inputs.front().name;
  const std::int64_t length = sequences.shape[1];
  const auto traced_for = [&](std::int64_t tokens, const Inputs& more) {
    options.inputs.resize(1);
    for (const auto& [own, tensor] : more) options.inputs.push_back({own, tensor.shape, tensor.dtype});
    options.inputs.front().shape = sequences.shape;
    options.inputs.front().shape[1] = tokens;
    return trace(options);
  };
  options.probes = true;
  const Program full = traced_for(length, extras.all);
  options.capacity = length;
  const Program first = traced_for(prompt, extras.all);
  options.states = first.states;
  const Program step = traced_for(1, extras.lasting);

  std::map<Call, std::vector<HostTensor>> decoded;
  const auto decode = [&](const Program& program, std::int64_t position, std::int64_t tokens) {
    const Inputs& more = position == 0 ? extras.all : extras.lasting;
    for_each_output(executor, program, together({{name, tokens_of(sequences, position, tokens)}}, more), position,
                    [&](const Call& call, const Instruction& probe, std::vector<Held> parts) {
                      const Shape& shape = program.values[probe.inputs[0]].shape;
                      if (!parts.empty()) decoded[call].push_back(assemble(std::move(parts), shape, DType::f32));
                    });
  };
  decode(first, 0, prompt);
  for (std::int64_t position = prompt; position < length; ++position) decode(step, position, 1);

  std::vector<ModuleComparison> modules;
  for_each_output(
      executor, full, together({{name, sequences}}, extras.all), 0,
      [&](const Call& call, const Instruction& probe, const std::vector<Held>& parts) {
        const Shape& shape = full.values[probe.inputs[0]].shape;
        std::optional<HostTensor> theirs;
        if (const auto pieces = decoded.extract(call)) theirs = joined(pieces.mapped(), shape);
        if (theirs)
          modules.push_back({probe.path, compare(parts, *theirs, tolerance(probe.attributes.real("terms", 1)))});
        share(theirs, shape, executor.cluster().processes());
        if (theirs) executor.overwrite(probe.inputs[0], *theirs);
      });
  return modules;
}

}  // namespace shardwright
