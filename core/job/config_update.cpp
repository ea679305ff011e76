#include "job/config_update.hpp"

#include <algorithm>
#include <array>
#include <map>

#include "transfer/convert.hpp"

namespace shardwright {
namespace {

/// transformers 5 reads the first, and earlier versions the second.
constexpr std::array dtype_keys{"dtype", "torch_dtype"};

constexpr const char* quantisation_key = "quantization_config";

/// The float dtype with the most elements.
template <class Tensors>
std::optional<DType> main_dtype(const Tensors& tensors) {
  std::map<DType, double> elements;
  for (const auto& tensor : tensors) {
    if (is_convertible(tensor.dtype)) elements[tensor.dtype] += static_cast<double>(count(tensor.shape));
  }
  if (elements.empty()) return std::nullopt;
  return std::ranges::max_element(elements, {}, [](const auto& entry) { return entry.second; })->first;
}

/// Also in nested configs, such as a multimodal model's `text_config`.
Data with_dtype(const Data& config, const std::string& name) {
  Data result = config;
  for (const auto& [key, value] : config.as_table()) {
    if (value.is_table() && key.ends_with("_config")) result.set(key, with_dtype(value, name));
    if (value.is_text() && (key == dtype_keys[0] || key == dtype_keys[1])) result.set(key, name);
  }
  return result;
}

Data without_quantisation(const Data& config) {
  Data::Table rest;
  for (const auto& [key, value] : config.as_table()) {
    if (key != quantisation_key) rest.emplace_back(key, value.is_table() ? without_quantisation(value) : value);
  }
  return rest;
}

}  // namespace

std::string updated_config(const Input& input, const Plan& plan, const Data& options) {
  const std::optional<DType> after = main_dtype(plan.tensors);
  const bool changed = after != main_dtype(input.checkpoint().tensors);
  const bool is_cast = after && (changed || options.has("dtype"));
  if (!is_cast && !options.flag("dequantise")) return {};
  const Data config = input.config();
  Data updated = options.flag("dequantise") ? without_quantisation(config) : config;
  // Scales keep their dtype, and may well outnumber the plain weights.
  const std::optional<DType> dtype =
      options.has("dtype") && updated.has(quantisation_key) ? parse_dtype(options.text("dtype")) : after;
  if (is_cast && dtype) {
    updated = with_dtype(updated, torch_name(*dtype));
    if (changed && !config.has(dtype_keys[0]) && !config.has(dtype_keys[1])) {
      for (const char* key : dtype_keys) updated.set(key, torch_name(*dtype));
    }
  }
  return updated == config ? "" : updated.json(2) + "\n";
}

}  // namespace shardwright
