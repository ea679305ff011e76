#include "commands/check/repacking.hpp"

#include <fmt/format.h>

#include <shardwright/text.hpp>

#include "checkpoint/tensors.hpp"
#include "job/quantising.hpp"
#include "job/storing.hpp"
#include "model/encoded.hpp"
#include "model/reading.hpp"

namespace shardwright {
namespace {

void add_to(StateDict& state, const Parameter& tensor) {
  state.tensors.push_back({tensor.name, tensor.dtype, tensor.shape(), tensor.source});
}

bool is_weight(const Parameter& tensor) { return !tensor.encoded || !tensor.encoded->is_for_activations; }

/// Decoding shows nothing of these.
std::vector<std::shared_ptr<Parameter>> calibrated_in(const Parameter& tensor) {
  std::vector<std::shared_ptr<Parameter>> scales;
  for (std::size_t t = 0; tensor.encoded && t < tensor.encoded->tensors.size(); ++t) {
    if (!is_weight(tensor) || tensor.encoded->packing->tensors[t].is_for_activations)
      scales.push_back(tensor.encoded->tensors[t]);
  }
  return scales;
}

std::string storage_of(const Parameter& tensor) {
  if (!tensor.encoded) return std::string(name_of(tensor.dtype));
  std::vector<std::string> parts;
  for (const auto& packed : tensor.encoded->tensors)
    parts.push_back(fmt::format("{} {}", name_of(packed->dtype), bracketed(packed->shape())));
  return "packed as " + join(parts, " and ");
}

LogicalTensors plain_among(LogicalTensors tensors) {
  std::erase_if(tensors, [](const auto& entry) { return entry.second->encoded != nullptr; });
  return tensors;
}

/// Ours may list further weights as plain, which their shapes have borne out.
void expect_keys(const std::string& path, const Data& ours, const Data& expected, const std::string& whose,
                 Findings& findings) {
  if (expected.is_table() && ours.is_table()) {
    for (const auto& [key, value] : expected.as_table())
      expect_keys(join_path(path, key), ours[key], value, whose, findings);
    return;
  }
  const auto is_listed = [&](const Data& item) { return item.is_text() && contains(ours.as_list(), item); };
  if (ours == expected || (ours.is_list() && (expected.is_list() || expected.is_null()) &&
                           std::ranges::all_of(expected.as_list(), is_listed)))
    return;
  findings.problems.push_back(
      fmt::format("{}: {} is {}, and {} has {}", config_name, path, ours.json(), whose, expected.json()));
}

void expect_release(const Release& release, const Input& run, const LogicalTensors& ours, Repacking& sides,
                    Findings& findings) {
  release.arrange(sides.theirs);
  const std::map<std::string, Release::Lack> lacked = release.lacked_by(sides.theirs);
  const StoredParameters stored = parameters_of(run.state());
  for (const auto& [name, tensor] : release.tensors()) {
    const Release::Lack lack = lacked.contains(name) ? lacked.at(name) : Release::Lack::none;
    if (run.is_dropped(name)) continue;
    if (const auto mine = ours.find(name); mine != ours.end() && storage_of(*mine->second) != storage_of(*tensor)) {
      findings.problems.push_back(
          fmt::format("{}: it is {}, and in the release {}", name, storage_of(*mine->second), storage_of(*tensor)));
    }
    for (const auto& scales : calibrated_in(*tensor)) {
      const auto own = stored.find(scales->name);
      const bool has_own = own != stored.end() && storage_of(*own->second) == storage_of(*scales);
      add_to(sides.theirs, has_own ? *own->second : *scales);
      if (!has_own) findings.accepted.push_back({scales->name, why_taken(Release::Lack::activation_scales)});
    }
    if (lack == Release::Lack::none || !is_weight(*tensor)) continue;
    add_to(sides.theirs, *tensor);
    if (tensor->encoded) sides.quantised.erase(name);
    findings.accepted.push_back({name, why_taken(lack)});
  }
}

}  // namespace

Repacking repacking_of(const Context& context, const Input& ours, const Input& theirs, Findings& findings) {
  Repacking sides;
  sides.ours.config = ours.config();
  sides.theirs.config = theirs.config();
  sides.dtype = config_dtype(context.registry, language_config(context.registry, ours.config()));
  const LogicalTensors mine = logical_tensors(ours.decoded(ours.state(), {}));
  for (const auto& [name, tensor] : mine) {
    for (const auto& scales : calibrated_in(*tensor)) add_to(sides.ours, *scales);
    if (!is_weight(*tensor)) continue;
    add_to(sides.ours, *tensor);
    if (tensor->encoded && tensor->encoded->packing->rounding) sides.quantised[name] = tensor->encoded;
  }
  sides.theirs.tensors = stored_tensors(theirs.plain(true));
  const Registry& registry = context.registry;
  const std::string key = config_key(registry, "quantisation");
  const Data scheme = language_config(registry, ours.config())[key];
  const Data& asked = context.settings["output"]["quantise"];
  if (context.settings.has("like")) {
    const Release release(context, theirs);
    expect_release(release, theirs, asked.is_null() ? mine : plain_among(mine), sides, findings);
    const Data released = language_config(registry, release.input().config())[key];
    if (asked.is_null() && !released.is_null()) expect_keys(key, scheme, released, "the release", findings);
  }
  if (!asked.is_null()) expect_keys(key, scheme, config_of_scheme(registry, asked), asked.as_text(), findings);
  return sides;
}

}  // namespace shardwright
