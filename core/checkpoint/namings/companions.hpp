// The tensors that go with a quantised weight: [[companion]] and [[implied]] in docs/namings.md.
#pragma once

#include <shardwright/state_dict.hpp>

#include "checkpoint/namings/naming.hpp"

namespace shardwright {

/// The [[tensor]] entries. After each that is `packed` comes a copy for each of its companions, with that one's keys.
Data::List entries_with_companions(const Convention& convention);

/// The further names that a companion's expressions see. Null for any other tensor.
Data companion_locals(const Convention& convention, const Convention::Match& match);

/// For writing. Throws if one of a companion's `refused` conditions holds.
void require_acceptable(const Convention& convention, const Convention::Match& match);

/// The name of another tensor of a companion's module.
std::string sibling_name(const Mapping& mapping, const std::string& name, const std::string& kind);

/// Indices that count up in runs of one length, and so need not be stored.
struct Implied {
  std::string name;
  std::int64_t size = 0;
  std::int64_t runs = 1;

  StateDict::Tensor tensor() const;
};

/// Those that go with logical tensors of these shapes.
std::vector<Implied> implied_by(const Convention& convention, const std::map<std::string, Shape>& logical);

/// For writing. Throws for one with other values. Returns whether the model had any.
bool leave_out_implied(const Convention& convention, StateDict& logical);

}  // namespace shardwright
