#include "recipes.hpp"

#include <algorithm>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>
#include <shardwright/values.hpp>

#include "../form.hpp"

namespace shardwright::encodings {
namespace {

constexpr const char* is_calibrated = "its inputs are scaled by factors that calibration chose for the old values";

std::size_t rank_of(const Packing& packing) {
  int last = 0;
  for (const PackedDim& along : packing.tensors.front().dims) last = std::max(last, along.dim);
  return static_cast<std::size_t>(last) + 1;
}

std::string values_obstacle(const Form& form, DType dtype) {
  if (!form.is_float && (form.bits < 2 || form.bits > 8)) return "integers are written with 2 to 8 bits";
  if (!form.is_float && form.is_packed && !form.is_offset) return "signed integers are not packed here";
  if (form.is_float && form.bits == 6) return "floats of 6 bits are not written";
  if (form.is_float && (form.bits == 8 ? dtype != DType::f8_e4m3 : dtype == DType::f4))
    return "values of the dtype " + std::string(name_of(dtype)) + " are not written";
  if (form.is_packed && form.packs_columns != (form.group[1] == 1 && form.group[0] != 1))
    return "its values are packed across its groups";
  return form.input_factors ? is_calibrated : "";
}

std::string scales_obstacle(const Form& form, const Packing& packing, const Arithmetic& arithmetic) {
  const bool is_fp4 = form.is_float && form.bits == 4;
  const bool is_usual = form.global     ? is_fp4 && arithmetic.has_global_scale()
                        : is_fp4        ? arithmetic.has_exponents()
                        : form.is_float ? !arithmetic.has_global_scale()
                                        : is_convertible(arithmetic.scales);
  if (!is_usual || (form.scales_divide && arithmetic.scales != DType::f32))
    return "scales of the dtype " + std::string(name_of(arithmetic.scales)) + " are not written for such values";
  if (form.is_symmetric) return "";
  const DType zeros = packing.tensors[*form.zeros].header.dtype;
  if (form.is_float || form.group == std::array<std::int64_t, 2>{} || (zeros != DType::i8 && zeros != DType::i32))
    return "zero points are written only for integers, by group or by channel";
  return "";
}

Quantiser quantiser_for(const Form& form, DType scales, Quantiser usual) {
  if (form.global) return form.global_divides ? Quantiser::llmcompressor : Quantiser::plain;
  if (usual == Quantiser::llmcompressor) return usual;
  if (form.has_power_scales || form.scales_divide) return Quantiser::transformers;
  // A scale that is rounded to be stored must divide as it is stored.
  return scales == DType::f32 ? usual : Quantiser::plain;
}

/// Symmetric values suit any config, so they are written if any of its modules must have them.
bool wants_symmetry(const Data& config, bool is_awq) {
  const auto is_symmetric = [](const Data::Entry& modules) { return modules.second["sym"] == Data(true); };
  return config.flag("sym", !is_awq || !config.flag("zero_point", true)) ||
         std::ranges::any_of(config["dynamic"].as_table(), is_symmetric) ||
         std::ranges::any_of(config["extra_config"].as_table(), is_symmetric);
}

}  // namespace

Writing writing_of_form(const Packing& packing, Quantiser usual) {
  const Form form = form_of(packing);
  if (std::string obstacle = values_obstacle(form, packing.tensors[Form::values].header.dtype); !obstacle.empty())
    return {{}, std::move(obstacle)};
  const DType scales = packing.tensors[Form::scales].header.dtype;
  const Arithmetic arithmetic{.quantiser = quantiser_for(form, scales, usual),
                              .grid = !form.is_float   ? Grid::integers(static_cast<int>(form.bits))
                                      : form.bits == 8 ? e4m3_grid
                                                       : e2m1_grid,
                              .scales = scales,
                              .is_symmetric = form.is_symmetric,
                              .has_powers = form.has_power_scales,
                              .stores_reciprocal = form.scales_divide};
  return {{.arithmetic = arithmetic,
           .scales = Form::scales,
           .zeros = form.zeros,
           .global_scale = form.global,
           .shape = form.shape,
           .groups = form.order,
           .group_size = form.order ? form.group[1] : 0},
          scales_obstacle(form, packing, arithmetic)};
}

Writing writing_of_words(const Packing& packing, const Data& config) {
  if (packing.includes_input_scale) return {{}, is_calibrated};
  const std::int64_t bits = packing.attributes.at("bits").as_int();
  if (bits < 2 || bits > 8) return {{}, "integers are written with 2 to 8 bits"};
  const bool is_awq = packing.attributes.flag("is_awq");
  Recipe recipe{.arithmetic = {.grid = Grid::integers(static_cast<int>(bits)),
                               .scales = packing.tensors[2].header.dtype,
                               .is_symmetric = wants_symmetry(config, is_awq),
                               .stores_zeros_less_one = packing.attributes.flag("stores_zeros_less_one")},
                .scales = 2,
                .zeros = 1,
                .is_interleaved = is_awq};
  if (packing.tensors.size() > 3) {
    recipe.groups = 3;
    // Inputs that may be in any order are written in their own.
    const Packing::Tensor& scales = packing.tensors[2];
    if (scales.dims[0].dim == PackedDim::nothing && scales.header.shape[0] > 1)
      recipe.group_size = packing.tensors[3].dims[0].elements;
  }
  return {recipe};
}

std::optional<Packing> writable_words(std::optional<Packing> packing, const Data& config) {
  if (packing) packing->rounding = rounding_of(*packing, writing_of_words(*packing, config));
  return packing;
}

std::optional<Rounding> rounding_of(const Packing& packing, const Writing& writing) {
  if (!writing.obstacle.empty()) return std::nullopt;
  return rounding_of(writing.recipe, packing, rank_of(packing));
}

Packer packer_of(const Packing& packing, const Writing& writing) {
  if (!writing.obstacle.empty()) throw Error(writing.obstacle);
  return packer_for(writing.recipe, packing, rank_of(packing));
}

}  // namespace shardwright::encodings
