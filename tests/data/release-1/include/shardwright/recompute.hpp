// The ways in which a layer can trade time in the backward pass for memory.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <shardwright/export.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace shardwright {

/// From the least recomputing to the most. `both` is `select` and `comm` together.
enum class Recompute : std::uint8_t { none, select, comm, both, full };

inline constexpr std::array recompute_kinds{Recompute::none, Recompute::select, Recompute::comm, Recompute::both,
                                            Recompute::full};

SHARDWRIGHT_API std::string_view name_of(Recompute kind);
/// The share by which the kind lengthens the backward pass, where a profile does not say.
SHARDWRIGHT_API double default_extra_backward(Recompute kind);

/// For one layer and one micro-batch.
struct RecomputeCost {
  double activation_mb = 0;
  double backward_time = 0;

  bool operator==(const RecomputeCost&) const = default;
};

/// The kinds that a layer offers, and what each costs.
struct SHARDWRIGHT_API RecomputeProfile {
  std::map<Recompute, RecomputeCost> costs;

  std::vector<Recompute> offered() const;
  std::vector<Recompute> not_offered() const;
  /// These throw if no kind is offered.
  Recompute least() const;
  Recompute most() const;
  /// Every way to pick a chunk for each offered kind, the first kind varying fastest. Throws past a million.
  std::vector<std::map<Recompute, std::int64_t>> assignments(std::int64_t chunks) const;

  bool operator==(const RecomputeProfile&) const = default;
};

/// Each kind's mean over the profiles that offer it. `warn` is told of each kind that only some offer.
SHARDWRIGHT_API RecomputeProfile mean_profile(const std::vector<RecomputeProfile>& profiles,
                                              const std::function<void(const std::string&)>& warn);

}  // namespace shardwright
