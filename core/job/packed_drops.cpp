#include "job/packed_drops.hpp"

#include <fmt/format.h>

#include <shardwright/text.hpp>

#include "checkpoint/tensors.hpp"
#include "model/encoder.hpp"
#include "model/reading.hpp"

namespace shardwright {
namespace {

std::string module_around(const std::string& name) { return name.substr(0, name.rfind('.')); }

Error parting_error(const Input& input, const std::string& gone, const std::string& kept) {
  return Error(fmt::format("cannot drop {}", gone),
               {.where = input.setting("drop").origin(),
                .cause = fmt::format("it is part of one quantised weight with {}, which would stay", kept),
                .works = fmt::format("--dequantise in place of that pattern; or --drop {}, for the whole module",
                                     module_around(kept))});
}

/// With each quantised weight as one. Nothing unless the config explains them all.
std::optional<StoredParameters> gathered_weights(const Input& input, const StateDict& state) {
  const Registry& registry = input.registry();
  try {
    const Data scheme = quantisation_from(
        registry, [&](const std::string& file) { return read_json(state, file); },
        language_config(registry, state.config)[config_key(registry, "quantisation")]);
    StoredParameters weights = parameters_of(state);
    Encoder(registry, without_keys(registry, scheme, input.settings()["allow_key"].as_texts())).gather(weights);
    return weights;
  } catch (const Error&) {
    return std::nullopt;
  }
}

/// Whether the config says that a loader reads these scales for activations.
bool is_asked_for(const Parameter& weight, const std::string& scales) {
  const Scheme& scheme = *weight.encoded->scheme;
  const auto packing = scheme.encoding.packing({weight.name, DType::bf16, weight.encoded->shape}, scheme.config, {});
  return packing &&
         std::ranges::any_of(packing->tensors, [&](const Packing::Tensor& one) { return one.header.name == scales; });
}

void require_whole_packing(const Input& input, const Parameter& weight, const StoredParameters& kept) {
  const auto& tensors = weight.encoded->tensors;
  const auto is_for_activations = [&](std::size_t t) { return weight.encoded->packing->tensors[t].is_for_activations; };
  std::string staying;
  for (std::size_t t = 0; t < tensors.size() && staying.empty(); ++t) {
    if (!is_for_activations(t) && kept.contains(tensors[t]->name)) staying = tensors[t]->name;
  }
  const bool is_decoded = input.is_repacked() || input.settings()["output"].flag("dequantise");
  for (std::size_t t = 0; t < tensors.size() && !staying.empty(); ++t) {
    const std::string& name = tensors[t]->name;
    if (!kept.contains(name) && (!is_for_activations(t) || (!is_decoded && is_asked_for(weight, name))))
      throw parting_error(input, name, staying);
  }
}

/// For packings that are unknown: no module keeps its values and loses scales, or a tensor that lies below the values.
void require_whole_modules(const Input& input, const StoredParameters& all, const StoredParameters& kept) {
  const Registry& registry = input.registry();
  std::map<std::string, std::string> values;
  std::map<std::string, std::string> scales;
  for (const auto& entry : kept) {
    if (!packed_tensor_in(registry, StoredParameters{entry}).empty()) values[module_around(entry.first)] = entry.first;
    if (has_weight_scales(registry, {entry})) scales[module_around(entry.first)] = entry.first;
  }
  for (const auto& entry : all) {
    if (kept.contains(entry.first)) continue;
    const std::string module = module_around(entry.first);
    if (values.contains(module) && has_weight_scales(registry, {entry}))
      throw parting_error(input, entry.first, values[module]);
    if (scales.contains(module) && !packed_tensor_in(registry, StoredParameters{entry}).empty())
      throw parting_error(input, entry.first, scales[module]);
    if (const auto above = values.find(module_around(module)); above != values.end() && above->second == module)
      throw parting_error(input, entry.first, module);
  }
}

}  // namespace

void require_whole_weights(const Input& input, const StateDict& before) {
  const StateDict& after = input.opened();
  if (after.tensors.size() == before.tensors.size() || packed_tensor_in(input.registry(), before).empty()) return;
  const StoredParameters kept = parameters_of(after);
  if (const auto weights = gathered_weights(input, before)) {
    for (const auto& entry : *weights) {
      if (entry.second->encoded) require_whole_packing(input, *entry.second, kept);
    }
  } else if (!gathered_weights(input, after)) {
    require_whole_modules(input, parameters_of(before), kept);
  }
}

}  // namespace shardwright
