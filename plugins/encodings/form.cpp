#include "form.hpp"

#include <utility>

namespace shardwright::encodings {
namespace {

constexpr std::array<std::pair<const char*, bool Form::*>, 8> form_flags{{{"is_float", &Form::is_float},
                                                                          {"is_packed", &Form::is_packed},
                                                                          {"packs_columns", &Form::packs_columns},
                                                                          {"is_offset", &Form::is_offset},
                                                                          {"is_symmetric", &Form::is_symmetric},
                                                                          {"has_power_scales", &Form::has_power_scales},
                                                                          {"scales_divide", &Form::scales_divide},
                                                                          {"global_divides", &Form::global_divides}}};

constexpr std::array<std::pair<const char*, std::optional<std::size_t> Form::*>, 5> form_places{
    {{"zeros", &Form::zeros},
     {"global", &Form::global},
     {"order", &Form::order},
     {"shape", &Form::shape},
     {"input_factors", &Form::input_factors}}};

}  // namespace

Data attributes_of(const Form& form) {
  Data attributes{{"bits", form.bits}, {"rows", form.group[0]}, {"columns", form.group[1]}};
  for (const auto& [key, flag] : form_flags) {
    if (form.*flag) attributes.set(key, true);
  }
  for (const auto& [key, place] : form_places) {
    if (form.*place) attributes.set(key, *(form.*place));
  }
  return attributes;
}

Form form_of(const Packing& packing) {
  const Data& attributes = packing.attributes;
  Form form{.bits = attributes.at("bits").as_int(),
            .group = {attributes.at("rows").as_int(), attributes.at("columns").as_int()}};
  for (const auto& [key, flag] : form_flags) form.*flag = attributes.flag(key);
  for (const auto& [key, place] : form_places) {
    if (attributes.has(key)) form.*place = static_cast<std::size_t>(attributes[key].as_int());
  }
  return form;
}

}  // namespace shardwright::encodings
