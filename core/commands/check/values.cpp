#include "commands/check/values.hpp"

#include <fmt/format.h>

#include <bit>
#include <cmath>
#include <mutex>
#include <shardwright/text.hpp>
#include <shardwright/values.hpp>

#include "base/buffer.hpp"
#include "commands/check/rounding.hpp"
#include "transfer/streaming.hpp"

namespace shardwright {
namespace {

/// Finding a cause reads a tensor several times more.
constexpr std::size_t max_diagnosed = 64;

std::span<const float> widened(DType dtype, std::span<const std::byte> bytes, std::int64_t elements, Buffer& buffer) {
  if (dtype != DType::f32) {
    const std::span<std::byte> wide = buffer.take(bytes_of(DType::f32, elements));
    convert(dtype, bytes, DType::f32, wide);
    bytes = wide;
  }
  return {reinterpret_cast<const float*>(bytes.data()), static_cast<std::size_t>(elements)};
}

/// The elements that lie more than half a step of `dtype` from the exact ones. One that overflowed does.
Difference beyond_rounding(DType dtype, std::span<const float> rounded, std::span<const float> exact) {
  const float share = half_step(dtype);
  const float among_smallest = least_half_step(dtype);
  constexpr std::uint32_t exponent_bits = 0x7F800000U;
  Difference difference;
  for (std::size_t i = 0; i < exact.size(); ++i) {
    const auto power = std::bit_cast<float>(std::bit_cast<std::uint32_t>(exact[i]) & exponent_bits);
    const float distance = std::fabs(rounded[i] - exact[i]);
    if (std::isfinite(distance) && distance <= std::max(power * share, among_smallest)) continue;
    if (rounded[i] == exact[i] || (std::isnan(rounded[i]) && std::isnan(exact[i]))) continue;
    difference += {1, distance};
  }
  return difference;
}

std::string how_it_differs(const Pair& pair) {
  const StateDict::Tensor& ours = pair.ours;
  const StateDict::Tensor& theirs = *pair.theirs;
  if (ours.shape != theirs.shape)
    return fmt::format("its shape is {}, against {}", bracketed(ours.shape), bracketed(theirs.shape));
  if (!pair.is_comparable())
    return fmt::format("its dtype is {}, against {}", name_of(ours.dtype), name_of(theirs.dtype));
  if (pair.quantised) return to_string(pair.difference) + ", which is more than quantising rounds";
  if (ours.dtype == theirs.dtype) return to_string(pair.difference);
  return fmt::format("{} ({} against {}){}", to_string(pair.difference), name_of(ours.dtype), name_of(theirs.dtype),
                     pair.keeps_precision ? ", and it must keep its precision"
                     : pair.rounded_to    ? ", which is more than rounding"
                                          : "");
}

}  // namespace

void compare_values(std::vector<Pair>& pairs, Work& work) {
  std::vector<Bands> bands;
  bands.reserve(pairs.size());
  for (const Pair& pair : pairs)
    bands.emplace_back(pair.is_judged_by_groups() ? Shape{0} : pair.ours.shape, pair.ours.dtype);
  std::vector<std::array<Buffer, 4>> scratch(work.threads());
  std::mutex mutex;
  const auto expect = [&](std::size_t t, const Region& band, ReadPlan& plan) {
    pairs[t].ours.source->expect(band, plan);
    if (pairs[t].is_comparable()) pairs[t].theirs->source->expect(band, plan);
  };
  const auto visit = [&](std::size_t t, const Region& band, std::size_t thread) {
    Pair& pair = pairs[t];
    auto& buffers = scratch[thread];
    const DType dtype = pair.ours.dtype;
    const std::int64_t elements = count(band);
    const std::span<std::byte> ours = buffers[0].take(bytes_of(dtype, elements));
    pair.ours.source->read(band, ours);
    if (!pair.is_comparable()) return;
    const DType other_dtype = pair.theirs->dtype;
    const std::span<std::byte> theirs = buffers[1].take(bytes_of(other_dtype, elements));
    pair.theirs->source->read(band, theirs);
    const Difference difference = pair.rounded_to
                                      ? beyond_rounding(*pair.rounded_to, widened(dtype, ours, elements, buffers[2]),
                                                        widened(other_dtype, theirs, elements, buffers[3]))
                                      : Difference::between(dtype, ours, other_dtype, theirs);
    const std::lock_guard lock(mutex);
    pair.difference += difference;
  };
  for_each_band(bands, {"checking", expect, visit}, work);
  compare_quantised(pairs, work);
}

Data::List add_differences(const std::vector<Pair>& pairs, const Context& context, Findings& findings,
                           std::vector<std::string>& explained) {
  std::vector<const Pair*> unequal;
  std::vector<Mismatch> mismatches;
  for (const Pair& pair : pairs) {
    if (!pair.theirs) continue;
    if (pair.is_comparable() && pair.difference.elements == 0) {
      if (pair.quantised || pair.rounded_to) {
        findings.accepted.push_back({pair.ours.name, pair.quantised
                                                         ? "quantised, to within its rounding"
                                                         : "rounded to " + lower(name_of(*pair.rounded_to))});
      }
      continue;
    }
    unequal.push_back(&pair);
    if (mismatches.size() < max_diagnosed) mismatches.push_back({pair.ours, *pair.theirs});
  }
  std::vector<std::string> causes = context.ask<Auditor>().likely_causes(mismatches, context.work);
  causes.resize(unequal.size());
  Data::List differences;
  for (const Pair* pair : unequal) {
    const std::string& cause = causes[differences.size()];
    findings.problems.push_back(fmt::format("{}: {}", pair->ours.name, how_it_differs(*pair)));
    explained.push_back(findings.problems.back() + (cause.empty() ? "" : "; likely cause: " + cause));
    const bool has_size = pair->is_comparable() && std::isfinite(pair->difference.largest);
    differences.push_back({{"tensor", pair->ours.name},
                           {"largest", has_size ? Data(pair->difference.largest) : Data()},
                           {"cause", cause.empty() ? Data() : Data(cause.substr(0, cause.find(" (")))}});
  }
  return differences;
}

}  // namespace shardwright
