#include "scaled.hpp"

#include "packed.hpp"
#include "rows.hpp"
#include "writing/fusions.hpp"
#include "writing/recipes.hpp"

namespace shardwright::encodings {

std::optional<TensorHeader> Scaled::weight_in(const TensorHeader& stored, const Data& /*config*/) const {
  if (stored.shape.size() < 2 || held_by(stored) != Holds::values || last_name(stored.name) == "qweight")
    return std::nullopt;
  return TensorHeader{renamed(stored.name, "_packed", "").value_or(stored.name), DType::f32, stored.shape};
}

std::optional<Packing> Scaled::packing(const TensorHeader& weight, const Data& config, const Find& stored) const {
  if (weight.shape.size() < 2) return std::nullopt;
  const auto laid_out = [&](const Layout& layout) {
    Packing packing = packed_as(layout, weight, stored);
    packing.rounding = rounding_of(packing, writing_of_form(packing, quantiser()));
    return packing;
  };
  const auto named = [&]() -> std::optional<Packing> {
    const std::optional<Layout> layout = layout_by_name(weight, config);
    return layout ? std::optional(laid_out(*layout)) : std::nullopt;
  };
  if (!stored) return named();
  std::vector<Packing> offered;
  for (const Layout& layout : layouts(weight, config)) offered.push_back(laid_out(layout));
  return offered.empty() ? std::nullopt : std::optional(fitting(offered, stored, named));
}

void Scaled::decode(const Packing& packing, const Data& /*config*/, const std::vector<Array>& packed,
                    const Array& weight) const {
  decode_rows(packing, packed, weight);
}

Encoding::Holds Scaled::holds(const TensorHeader& stored) const { return held_by(stored); }

Packer Scaled::packer(const Packing& packing, const Data& /*config*/) const {
  return packer_of(packing, writing_of_form(packing, quantiser()));
}

std::vector<std::vector<std::string>> Scaled::fused(const std::vector<std::string>& weights) const {
  return fused_among(weights);
}

}  // namespace shardwright::encodings
