#include <fmt/format.h>

#include <cmath>
#include <shardwright/error.hpp>
#include <shardwright/recompute.hpp>

namespace shardwright {
namespace {

constexpr double max_assignments = 1e6;

std::vector<Recompute> kinds_where(const RecomputeProfile& profile, bool is_offered) {
  std::vector<Recompute> kinds;
  for (const Recompute kind : recompute_kinds) {
    if (profile.costs.contains(kind) == is_offered) kinds.push_back(kind);
  }
  return kinds;
}

void require_a_kind(const RecomputeProfile& profile) {
  if (profile.costs.empty()) throw Error("the layer offers no kind of recomputation, not even `none`");
}

}  // namespace

std::string_view name_of(Recompute kind) {
  constexpr std::array names{"none", "select", "comm", "both", "full"};
  return names.at(static_cast<std::size_t>(kind));
}

double default_extra_backward(Recompute kind) {
  constexpr std::array shares{0.0, 0.04, 0.125, 0.165, 0.5};
  return shares.at(static_cast<std::size_t>(kind));
}

std::vector<Recompute> RecomputeProfile::offered() const { return kinds_where(*this, true); }
std::vector<Recompute> RecomputeProfile::not_offered() const { return kinds_where(*this, false); }

Recompute RecomputeProfile::least() const {
  require_a_kind(*this);
  return costs.begin()->first;
}

Recompute RecomputeProfile::most() const {
  require_a_kind(*this);
  return costs.rbegin()->first;
}

std::vector<std::map<Recompute, std::int64_t>> RecomputeProfile::assignments(std::int64_t chunks) const {
  const double ways = std::pow(static_cast<double>(chunks), static_cast<double>(costs.size()));
  if (chunks < 1 || ways > max_assignments) {
    throw Error(fmt::format("cannot list the assignments of {} kinds to {} chunks", costs.size(), chunks),
                {.works = "at least one chunk, and at most a million assignments"});
  }
  std::vector<std::map<Recompute, std::int64_t>> all(static_cast<std::size_t>(std::llround(ways)));
  for (std::int64_t number = 0; number < std::ssize(all); ++number) {
    std::int64_t digits = number;
    for (const auto& entry : costs) {
      all[number][entry.first] = digits % chunks;
      digits /= chunks;
    }
  }
  return all;
}

RecomputeProfile mean_profile(const std::vector<RecomputeProfile>& profiles,
                              const std::function<void(const std::string&)>& warn) {
  RecomputeProfile mean;
  for (const Recompute kind : recompute_kinds) {
    RecomputeCost sum;
    std::size_t offers = 0;
    for (const RecomputeProfile& profile : profiles) {
      const auto found = profile.costs.find(kind);
      if (found == profile.costs.end()) continue;
      sum.activation_mb += found->second.activation_mb;
      sum.backward_time += found->second.backward_time;
      ++offers;
    }
    if (offers == 0) continue;
    mean.costs[kind] = {sum.activation_mb / static_cast<double>(offers),
                        sum.backward_time / static_cast<double>(offers)};
    if (offers < profiles.size() && warn) {
      warn(fmt::format("`{}` is offered by only {} of {} profiles; its mean is over those", name_of(kind), offers,
                       profiles.size()));
    }
  }
  return mean;
}

}  // namespace shardwright
