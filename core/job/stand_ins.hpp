// Inputs that stand in for tokens, as an image's pixels do, with those that give their sizes and mark their places.
#pragma once

#include "execute/executor.hpp"
#include "model/facts.hpp"

namespace shardwright {

/// The ids that the given inputs stand in for.
Shape placeholders_in(const FamilyFacts& facts, const Inputs& inputs);

/// Throws unless the optional inputs, whose shapes are right, fit each other and the tokens.
void require_fit(const FamilyFacts& facts, const Inputs& inputs, const std::string& where);

/// How many tokens of one sequence add_stand_ins() needs. 0 if the model takes no such input.
std::int64_t room_for_stand_ins(const FamilyFacts& facts);

/// Puts the placeholders of one item among the first input's ids, or of two where their sizes may differ, and adds the
/// inputs that go with them. The floats are left as zeros.
void add_stand_ins(const FamilyFacts& facts, Inputs& inputs);

/// Changes each made-up id that is a placeholder by chance.
void avoid_placeholders(const FamilyFacts& facts, HostTensor& ids);

}  // namespace shardwright
