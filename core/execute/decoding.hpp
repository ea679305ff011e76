// Whether decoding token by token gives what one pass over all the tokens does.
#pragma once

#include <functional>
#include <vector>

#include "execute/comparison.hpp"
#include "execute/executor.hpp"

namespace shardwright {

/// Traces one model, or one module, with these options.
using Tracing = std::function<Program(const TraceOptions&)>;
/// The relative tolerance for a module whose sums have this many terms.
using Tolerance = std::function<double(double terms)>;

/// What comes with a prompt besides its tokens, such as images.
struct PromptExtras {
  Inputs all{};
  /// Those of them that each step of decoding is given too.
  Inputs lasting{};
};

/// Both sets of inputs as one.
Inputs together(Inputs inputs, const Inputs& more);

/// Throws unless the program, traced for decoding, keeps some state and has one input.
void require_decoder(const Program& program, const Inputs& inputs, const Data& settings);

/// `count` tokens of each sequence, from `first` on.
HostTensor tokens_of(const HostTensor& sequences, std::int64_t first, std::int64_t count);

/// Runs the first `prompt` tokens of `sequences` at once and the rest one by one; then all of them in one pass, which
/// after each module goes on from what decoding gave. So only the modules that lose their history differ.
///
/// The first input of `options` is the sequences, of any length. Every process calls this, and the first gets the
/// result.
std::vector<ModuleComparison> compare_decoding(Executor& executor, const Tracing& trace, TraceOptions options,
                                               const HostTensor& sequences, std::int64_t prompt,
                                               const Tolerance& tolerance, const PromptExtras& extras = {});

}  // namespace shardwright
