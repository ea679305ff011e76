#include "model/precision.hpp"

#include <shardwright/values.hpp>

#include "model/family.hpp"
#include "model/reading.hpp"
#include "model/tree.hpp"

namespace shardwright {
namespace {

/// Twice as many as the largest matrices that models keep precise.
constexpr std::int64_t most_small_elements = std::int64_t{1} << 22;
/// A small matrix has at most this share of the elements of the largest 16-bit tensor.
constexpr std::int64_t small_share = 8;

/// The elements of the largest 16-bit tensor; 0 unless 16-bit elements outnumber f32 ones.
std::int64_t largest_among_halves(const StoredParameters& stored) {
  std::int64_t largest = 0;
  double surplus = 0;
  for (const auto& [name, parameter] : stored) {
    if (!is_convertible(parameter->dtype)) continue;
    const std::int64_t elements = count(parameter->shape());
    const bool is_half = parameter->dtype != DType::f32;
    surplus += static_cast<double>(is_half ? elements : -elements);
    if (is_half) largest = std::max(largest, elements);
  }
  return surplus > 0 ? largest : 0;
}

bool is_small_beside(const Parameter& parameter, std::int64_t largest) {
  const std::int64_t elements = count(parameter.shape());
  return elements <= most_small_elements && (parameter.dims.size() <= 1 || elements <= largest / small_share);
}

}  // namespace

std::set<std::string> precise_tensors(const Registry& registry, const std::string& family, const Data& config,
                                      const StoredParameters& stored) {
  std::map<std::string, bool> declared;
  if (const auto root = outline(registry, family, config, stored).root) {
    for_each_node<Parameter>(*root, [&](const Parameter& one) { declared[one.name] = one.keeps_precision; });
  }
  const std::vector<std::string> patterns = Reading(registry, family, config).holding("keep_precision");
  const std::int64_t largest = largest_among_halves(stored);
  std::set<std::string> names;
  for (const auto& [name, parameter] : stored) {
    if (!is_convertible(parameter->dtype)) continue;
    const bool was_spared = largest > 0 && parameter->dtype == DType::f32 && is_small_beside(*parameter, largest);
    const auto own = declared.find(name);
    if ((own == declared.end() ? was_spared : own->second) || ends_like_any(patterns, name)) names.insert(name);
  }
  return names;
}

}  // namespace shardwright
