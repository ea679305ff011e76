// What the shipped encodings share.
#pragma once

#include <algorithm>
#include <cstring>
#include <shardwright/checked.hpp>
#include <shardwright/encoding.hpp>
#include <shardwright/plugin.hpp>
#include <shardwright/values.hpp>
#include <string>

namespace shardwright::encodings {

/// `name` with another ending. Nothing if it does not end in `from`.
inline std::optional<std::string> renamed(const std::string& name, std::string_view from, std::string_view to) {
  if (!name.ends_with(from)) return std::nullopt;
  return name.substr(0, name.size() - from.size()).append(to);
}

inline bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

/// What follows the last dot.
inline std::string_view last_name(std::string_view path) { return path.substr(path.rfind('.') + 1); }

/// The module that holds a weight. Stacked experts' tensors stand for their own.
inline std::string module_of(const std::string& weight) { return renamed(weight, ".weight", "").value_or(weight); }

inline std::uint32_t word_at(const Array& words, std::int64_t index) {
  std::uint32_t word = 0;
  std::memcpy(&word, words.data + index * std::int64_t{sizeof word}, sizeof word);
  return word;
}

inline bool is_fp8(DType dtype) {
  return dtype == DType::f8_e4m3 || dtype == DType::f8_e5m2 || dtype == DType::f8_e4m3fnuz;
}

inline bool is_for_activations(const TensorHeader& stored) {
  const std::string_view name = last_name(stored.name);
  if (stored.name.ends_with("k_proj.k_bias") || stored.name.ends_with("v_proj.v_bias")) return true;
  // Some plain models have gains of these names, but those are vectors.
  return (stored.shape.empty() || stored.shape.back() == 1) &&
         is_one_of(name, {"q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale", "q_zero_point", "k_zero_point",
                          "v_zero_point", "q_global_scale", "k_global_scale", "v_global_scale", "input_scale",
                          "input_zero_point", "input_global_scale", "output_scale", "output_zero_point",
                          "output_global_scale"});
}

/// It also knows the tensors of the methods that no shipped encoding reads, so that none passes for a plain one.
inline Encoding::Holds held_by(const TensorHeader& stored) {
  using Holds = Encoding::Holds;
  if (is_for_activations(stored)) return Holds::activation_scales;
  const std::string_view name = last_name(stored.name);
  const bool is_narrow = bits_of(stored.dtype) <= 8 && stored.dtype != DType::boolean;
  if (name.find("weight_scale") != std::string_view::npos || name.ends_with("_scale_inv") ||
      name.ends_with("_proj_scale") || (stored.dtype == DType::f8_e8m0 && name != "weight") ||
      (is_narrow && (name.ends_with("_scales") || name.ends_with("scale") || name.ends_with("_zero_point"))) ||
      is_one_of(name, {"scales", "qzeros", "g_idx", "weight_zero_point", "weight_zp", "weight_g_idx",
                       "weight_global_scale", "weight_offset", "qscale_weight", "pre_quant_scale", "smooth_scale",
                       "input_scale", "input_global_scale"}))
    return Holds::weight_scales;
  // A causal mask may be bytes too, but its first dim is 1.
  const bool is_matrix =
      stored.shape.size() >= 2 && (stored.shape.front() > 1 || name == "weight" || is_fp8(stored.dtype));
  const bool is_words = stored.dtype == DType::i32 || stored.dtype == DType::u32;
  const bool is_named = is_one_of(name, {"qweight", "weight_packed"}) || name.ends_with("_proj_packed");
  return is_named || (is_matrix && (is_narrow || (is_words && name == "weight"))) ? Holds::values : Holds::nothing;
}

/// Whether the checkpoint has each of a packing's tensors, as it says.
inline bool is_stored(const Packing& packing, const Encoding::Find& stored) {
  return std::ranges::all_of(packing.tensors, [&](const Packing::Tensor& tensor) {
    const auto found = stored(tensor.header.name);
    return found && found->shape == tensor.header.shape &&
           (found->dtype == tensor.header.dtype ||
            (is_convertible(found->dtype) && is_convertible(tensor.header.dtype)));
  });
}

inline bool has_same_groups(const Packing& one, const Packing& other) {
  return std::ranges::equal(one.tensors, other.tensors, [](const Packing::Tensor& a, const Packing::Tensor& b) {
    for (std::size_t d = 0; d < a.dims.size(); ++d) {
      if (a.header.shape[d] > 1 && a.dims[d] != b.dims[d]) return false;
    }
    return true;
  });
}

/// A config may give its modules different packings. The stored tensors mostly show which, and they are asked first,
/// since a config may name modules as they are in memory and not as they are stored. `named` gives the packing, if any,
/// that the module's name selects. If none fits, the host says what the result lacks.
template <class Named>
Packing fitting(const std::vector<Packing>& offered, const Encoding::Find& stored, Named named) {
  std::vector<const Packing*> fit;
  for (const Packing& packing : offered) {
    if (offered.size() > 1 && !is_stored(packing, stored)) continue;
    if (!fit.empty() && packing.tensors.size() > fit.front()->tensors.size()) fit.clear();
    if (fit.empty() || (packing.tensors.size() == fit.front()->tensors.size() && packing != *fit.front()))
      fit.push_back(&packing);
  }
  if (fit.size() == 1) return *fit.front();
  if (const std::optional<Packing> own = named(); own && (fit.empty() || is_stored(*own, stored))) return *own;
  if (fit.empty()) return offered.front();
  if (std::ranges::all_of(fit, [&](const Packing* other) { return has_same_groups(*fit.front(), *other); }))
    return *fit.front();
  throw Error("two of the config's group sizes fit its shapes, and its name selects neither");
}

/// For each of a weight's local indices along `dim`, the local index in `packed` of what covers it.
inline std::vector<std::int64_t> places(const Array& weight, std::size_t dim, const Array& packed,
                                        std::size_t packed_dim, std::int64_t group) {
  std::vector<std::int64_t> all = weight.indices(dim);
  for (std::int64_t& index : all) index = local_index(packed.region[packed_dim], index / group);
  return all;
}

}  // namespace shardwright::encodings
