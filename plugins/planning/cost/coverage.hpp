// How far an estimate can be trusted: the error that was measured for its stack, and whether those runs were like it.
#pragma once

#include "cost/stack.hpp"
#include "cost/traced_model.hpp"

namespace shardwright::cost {

/// What tells one run from another, as numbers and words.
Data traits_of(const Layout& layout, const Training& training, TracedModel& model);

/// A span has the least and the most of each number, and all the words.
void widen(Data& span, const Data& traits);

/// For `time` and `memory`, what the stack's profile records, with `outside`: the traits beyond its span.
Data accuracy_of(const Stack& stack, const Data& traits);

/// One line for each of `time` and `memory`, from such a table or from a profile's `checked`.
std::string accuracy_text(const Data& accuracy);

}  // namespace shardwright::cost
