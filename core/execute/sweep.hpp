// Stretches of a program that run one member of a stack at a time, so that a rank never holds all its experts.
//
// An op's rule says along which dims its kernel can work on any part. So a rank can treat each of its members as if it
// were on a rank of its own.
#pragma once

#include <map>
#include <optional>
#include <shardwright/program.hpp>
#include <shardwright/registry.hpp>
#include <vector>

namespace shardwright {

struct Sweep {
  /// For each operand, the dim that counts the members. A result that has none is summed over them.
  using Along = std::vector<std::optional<std::size_t>>;
  struct Step {
    std::size_t instruction;
    Along inputs;
    Along outputs;
  };

  /// Loads and ops, in order. The instructions between them depend on none of them, and run first.
  std::vector<Step> steps;
  /// A value whose first dim counts the members.
  std::size_t stack;
  /// The instruction at which it runs. A load that comes before a collective waits until then.
  std::size_t begin;

  std::size_t end() const { return steps.back().instruction + 1; }
};

/// By `begin`.
std::map<std::size_t, Sweep> sweeps_in(const Registry& registry, const Program& program);

}  // namespace shardwright
