// What the shipped encodings share.
#pragma once

#include <algorithm>
#include <shardwright/checked.hpp>
#include <shardwright/encoding.hpp>
#include <shardwright/plugin.hpp>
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

/// It also knows the tensors of the methods that no shipped encoding reads, so that none passes for a plain one.
inline Encoding::Holds held_by(const TensorHeader& stored) {
  using Holds = Encoding::Holds;
  const std::string_view name = last_name(stored.name);
  const bool is_narrow = bits_of(stored.dtype) <= 8 && stored.dtype != DType::boolean;
  // Some plain models have gains of these names, but those are vectors.
  if ((stored.shape.empty() || stored.shape.back() == 1) &&
      is_one_of(name, {"q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale", "q_zero_point", "k_zero_point",
                       "v_zero_point", "input_scale", "input_zero_point", "output_scale", "output_zero_point"}))
    return Holds::activation_scales;
  if (name.starts_with("weight_scale") || name.ends_with("_scale_inv") || name.ends_with("_proj_scale") ||
      (name.ends_with("_scales") && is_narrow) ||
      is_one_of(name, {"scales", "qzeros", "g_idx", "weight_zero_point", "weight_g_idx", "weight_global_scale",
                       "weight_offset", "pre_quant_scale", "smooth_scale", "input_scale", "input_global_scale"}))
    return Holds::weight_scales;
  // A causal mask may be bytes too, but its first dim is 1.
  const bool is_matrix = stored.shape.size() >= 2 && stored.shape.front() > 1;
  const bool is_words = stored.dtype == DType::i32 || stored.dtype == DType::u32;
  return is_one_of(name, {"qweight", "weight_packed"}) || (is_matrix && (is_narrow || (is_words && name == "weight")))
             ? Holds::values
             : Holds::nothing;
}

/// A config may give its modules different packings. This is the one that the stored shapes show, or else the first.
inline Packing fitting(const std::vector<Packing>& offered, const Encoding::Find& stored) {
  const auto is_stored = [&](const Packing::Tensor& tensor) {
    const auto found = stored(tensor.header.name);
    return found && found->shape == tensor.header.shape;
  };
  const auto has_same_groups = [](const Packing::Tensor& a, const Packing::Tensor& b) {
    for (std::size_t d = 0; d < a.dims.size(); ++d) {
      if (a.header.shape[d] > 1 && a.dims[d].elements / a.dims[d].stored != b.dims[d].elements / b.dims[d].stored)
        return false;
    }
    return true;
  };
  if (!stored || offered.size() == 1) return offered.front();
  const Packing* chosen = nullptr;
  for (const Packing& packing : offered) {
    if (!std::ranges::all_of(packing.tensors, is_stored)) continue;
    if (chosen == nullptr) chosen = &packing;
    if (!std::ranges::equal(chosen->tensors, packing.tensors, has_same_groups))
      throw Error(
          "two of the config's group sizes fit its shapes, and choosing by the module's name is not implemented");
  }
  return chosen != nullptr ? *chosen : offered.front();
}

/// Whether one of the config's lists of plain modules names this weight. The lists hold pieces of paths, globs and
/// simple regular expressions; here each means its words, in order. From a config alone a language model has its usual
/// paths, without the word that a multimodal checkpoint has for it.
inline bool is_exempt(const std::string& weight, const Data& config) {
  for (const char* key : {"modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules"}) {
    for (std::string pattern : config[key].as_texts()) {
      if (pattern.starts_with("re:")) pattern.erase(0, 3);
      std::ranges::replace_if(
          pattern, [](char c) { return c == '*' || c == '$' || c == '^' || c == '\\'; }, '.');
      const std::string path = "." + weight + ".";
      std::size_t at = 0;
      for (std::size_t start = 0, end = 0; start < pattern.size() && at != std::string::npos; start = end + 1) {
        end = std::min(pattern.find('.', start), pattern.size());
        const std::string word = pattern.substr(start, end - start);
        if (word.empty()) continue;
        const std::size_t found = path.find("." + word + ".", at);
        if (found != std::string::npos || !is_one_of(word, {"language_model", "text_model", "llm"})) at = found;
      }
      if (at != std::string::npos) return true;
    }
  }
  return false;
}

/// For each of a weight's local indices along `dim`, the local index in `packed` of what covers it.
inline std::vector<std::int64_t> places(const Array& weight, std::size_t dim, const Array& packed,
                                        std::size_t packed_dim, std::int64_t group) {
  std::vector<std::int64_t> all = weight.indices(dim);
  for (std::int64_t& index : all) index = local_index(packed.region[packed_dim], index / group);
  return all;
}

}  // namespace shardwright::encodings
