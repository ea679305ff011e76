#include "job/weights.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <shardwright/spec_data.hpp>
#include <shardwright/values.hpp>

#include "model/encoded.hpp"

namespace shardwright {
namespace {

bool all_finite(std::span<const std::byte> bytes) {
  std::uint32_t largest = 0;
  for (const float value : std::span(reinterpret_cast<const float*>(bytes.data()), bytes.size() / sizeof(float))) {
    largest = std::max(largest, std::bit_cast<std::uint32_t>(value) & 0x7FFFFFFFU);
  }
  return largest < 0x7F800000U;
}

/// From i32 to i64. `in` may be the end of `out`.
void widen_integers(std::span<const std::byte> in, std::span<std::byte> out) {
  for (std::size_t i = 0; i < in.size() / sizeof(std::int32_t); ++i) {
    std::int32_t narrow = 0;
    std::memcpy(&narrow, &in[i * sizeof narrow], sizeof narrow);
    const std::int64_t wide = narrow;
    std::memcpy(&out[i * sizeof wide], &wide, sizeof wide);
  }
}

bool is_written_by(const Checkpoint& checkpoint, const Plan& plan) {
  return checkpoint.plan && to_data(checkpoint.plan->mesh) == to_data(plan.mesh.stored()) &&
         checkpoint.plan->tensors == plan.tensors;
}

}  // namespace

Weights::Weights(const Input& input, const Plan& plan, Work& work, bool looks_for_nan)
    : input_(input),
      mesh_(plan.mesh),
      work_(work),
      looks_for_nan_(looks_for_nan),
      is_stored_layout_(is_written_by(input.checkpoint(), plan)) {
  if (!is_stored_layout_) input.require_weights();
}

WeightReader Weights::reader() {
  return [this](const Parameter& parameter, std::int64_t rank, const Region& region, std::span<std::byte> out) {
    read(parameter, rank, region, out);
  };
}

const StoredSource* Weights::direct_source(const Parameter& parameter) const {
  // A mutator's wrapper has to be read through, from whichever files hold the region.
  return is_stored_layout_ ? dynamic_cast<const StoredSource*>(parameter.source.get()) : nullptr;
}

void Weights::expect(const Parameter& parameter, std::int64_t rank, const Region& region, ReadPlan& plan) const {
  if (!parameter.source) return;
  if (parameter.encoded) {
    return parameter.encoded->for_each_part(
        region, [&](const Parameter& packed, const Region& part) { expect(packed, rank, part, plan); });
  }
  const StoredSource* direct = direct_source(parameter);
  if (direct == nullptr || !direct->expect_from_rank(mesh_.stored_rank(rank), region, plan))
    parameter.source->expect(region, plan);
}

void Weights::read_stored(const Parameter& parameter, std::int64_t rank, const Region& region,
                          std::span<std::byte> out) const {
  if (!parameter.source) throw Error(fmt::format("{} has no values", parameter.name));
  if (parameter.encoded) {
    return parameter.encoded->decode(
        region,
        [&](const Parameter& packed, const Region& part, std::span<std::byte> to) {
          read_stored(packed, rank, part, to);
        },
        out);
  }
  const StoredSource* direct = direct_source(parameter);
  if (direct != nullptr && direct->read_from_rank(mesh_.stored_rank(rank), region, out)) return;
  input_.require_weights();
  if (!out.empty()) parameter.source->read(region, out);
}

void Weights::read(const Parameter& parameter, std::int64_t rank, const Region& region, std::span<std::byte> out) {
  const std::span<std::byte> stored = out.last(static_cast<std::size_t>(bytes_of(parameter.dtype, count(region))));
  read_stored(parameter, rank, region, stored);
  const bool holds_floats = is_convertible(parameter.dtype);
  if (holds_floats && parameter.dtype != DType::f32) convert(parameter.dtype, stored, DType::f32, out);
  if (parameter.dtype == DType::i32) widen_integers(stored, out);
  if (holds_floats && looks_for_nan_ && !all_finite(out)) {
    const std::lock_guard lock(mutex_);
    non_finite_.emplace(parameter.name, rank);
  }
  work_.advance(std::ssize(out));
}

void Weights::finish() const { input_.require_unchanged(); }

}  // namespace shardwright
