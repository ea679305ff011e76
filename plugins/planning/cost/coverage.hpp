// How far an estimate can be trusted: the error that was measured for its trainer, and whether those runs were like it.
#pragma once

#include "cost/traced_model.hpp"
#include "cost/trainer.hpp"

namespace shardwright::cost {

/// What tells one run from another, as numbers and words.
Data traits_of(const ParallelConfig& layout, const Training& training, TracedModel& model);

/// A span has the least and the most of each number, and all the words.
void widen(Data& span, const Data& traits);

/// For `time` and `memory`, what the trainer's profile records, with `outside`: the traits beyond its span.
Data accuracy_of(const Trainer& trainer, const Data& traits);

/// One line for each of `time` and `memory`, from such a table or from a profile's `checked`.
std::string accuracy_text(const Data& accuracy);

}  // namespace shardwright::cost
