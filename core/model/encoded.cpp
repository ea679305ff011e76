#include "model/encoded.hpp"

#include <fmt/format.h>

#include <array>
#include <numeric>
#include <shardwright/checked.hpp>
#include <shardwright/values.hpp>

#include "base/buffer.hpp"
#include "registry/blame.hpp"
#include "transfer/runs.hpp"

namespace shardwright {
namespace {

Array array_of(const Shape& whole, Region region, DType dtype, Buffer& buffer) {
  Shape shape = shape_of(region);
  std::byte* data = buffer.take(bytes_of(dtype, count(shape))).data();
  return {whole, std::move(region), std::move(shape), dtype, data};
}

/// The indices, `stored` for each `elements`, of the groups that `ranges` touch.
Ranges groups_in(const Ranges& ranges, std::int64_t elements, std::int64_t stored, std::int64_t size) {
  Ranges groups;
  for (const Range& range : ranges)
    append(groups, {range.begin / elements * stored, std::min(size, ceil_divide(range.end, elements) * stored)});
  return groups;
}

Array as_f32(const Array& stored, Buffer& buffer) {
  Array wide = array_of(stored.global_shape, stored.region, DType::f32, buffer);
  if (is_convertible(stored.dtype)) {
    convert(stored.dtype, stored.bytes(), DType::f32, wide.bytes());
    return wide;
  }
  std::array<float, 256> values{};
  for (std::size_t code = 0; code < values.size(); ++code) {
    const auto byte = static_cast<std::byte>(code);
    values.at(code) = static_cast<float>(number_at(stored.dtype, &byte, 0).value_or(0));
  }
  std::ranges::transform(stored.bytes(), wide.floats().begin(),
                         [&](std::byte code) { return values.at(std::to_integer<std::size_t>(code)); });
  return wide;
}

bool is_narrow_float(DType dtype) {
  return dtype == DType::f16 || dtype == DType::bf16 || name_of(dtype).starts_with("F8");
}

/// As the encoding has the weight.
Region as_encoded(const Encoded& weight, Region region) {
  if (weight.is_transposed) std::ranges::reverse(region);
  return region;
}

/// What is decoded for that.
Region groups_around(const Encoded& weight, Region wanted) {
  for (std::size_t d = 0; d < wanted.size() && !weight.packing->decodes_as_stored; ++d) {
    const std::int64_t group = weight.group(weight.is_transposed ? 1 - d : d);
    wanted[d] = groups_in(wanted[d], group, group, weight.shape[d]);
  }
  return wanted;
}

/// What that takes of the packed tensor `t`, if anything.
std::optional<Region> packed_part(const Encoded& weight, std::size_t t, const Region& groups) {
  if (weight.packing->decodes_as_stored && weight.packing->tensors[t].is_for_activations) return std::nullopt;
  const Shape all = weight.tensors[t]->shape();
  Region part = whole(all);
  for (std::size_t d = 0; d < all.size(); ++d) {
    if (const auto [dim, elements, stored] = weight.packing->tensors[t].dims[d]; dim != PackedDim::nothing)
      part[d] = groups_in(groups[dim], elements, stored, all[d]);
  }
  return part;
}

}  // namespace

Encoding::~Encoding() = default;

std::optional<KnownKeys> Encoding::known_keys() const { return std::nullopt; }
std::vector<std::string> Encoding::files() const { return {}; }
Data Encoding::config_from(const Data& file) const { return file; }

Data Encoding::exempting(const Data& /*config*/, const std::vector<std::string>& /*weights*/) const {
  throw Error("its config has no way to say that a weight is plain");
}

Packer Encoding::packer(const Packing& /*packing*/, const Data& /*config*/) const {
  throw Error("it reads such weights, and does not write them");
}

std::vector<std::vector<std::string>> Encoding::fused(const std::vector<std::string>& /*weights*/) const { return {}; }
std::optional<NamedScheme> Encoding::scheme(const std::string& /*name*/) const { return std::nullopt; }
std::vector<std::string> Encoding::schemes() const { return {}; }

Encoding::Holds Encoding::holds(const TensorHeader& stored) const {
  try {
    return weight_in(stored, {}) ? Holds::values : Holds::nothing;
  } catch (const std::exception&) {
    // It cannot tell without a config.
    return Holds::nothing;
  }
}

PackedDim Encoded::along(std::size_t t, std::size_t d) const {
  PackedDim along = packing->tensors[t].dims[d];
  if (is_transposed && along.dim != PackedDim::nothing) along.dim = 1 - along.dim;
  return along;
}

std::int64_t Encoded::group(std::size_t dim) const {
  std::int64_t elements = 1;
  for (std::size_t t = 0; t < tensors.size(); ++t) {
    for (std::size_t d = 0; d < packing->tensors[t].dims.size(); ++d) {
      if (along(t, d).dim == static_cast<int>(dim)) elements = std::lcm(elements, along(t, d).elements);
    }
  }
  return elements;
}

void Encoded::read(const Region& region, std::span<std::byte> out) const {
  if (is_for_activations) return tensors.front()->source->read(region, out);
  decode(
      region,
      [](const Parameter& packed, const Region& part, std::span<std::byte> to) { packed.source->read(part, to); }, out);
}

void Encoded::expect(const Region& region, ReadPlan& plan) const {
  if (is_for_activations) return tensors.front()->source->expect(region, plan);
  for_each_part(region, [&](const Parameter& packed, const Region& part) { packed.source->expect(part, plan); });
}

void Encoded::for_each_part(const Region& region,
                            const std::function<void(const Parameter&, const Region&)>& use) const {
  if (count(region) == 0) return;
  const Region groups = groups_around(*this, as_encoded(*this, region));
  for (std::size_t t = 0; t < tensors.size(); ++t) {
    if (const std::optional<Region> part = packed_part(*this, t, groups)) use(*tensors[t], *part);
  }
}

void Encoded::decode(const Region& region, const Reader& reader, std::span<std::byte> out) const {
  if (out.empty()) return;
  const Region wanted = as_encoded(*this, region);
  Region groups = groups_around(*this, wanted);

  std::vector<Buffer> buffers(2 * tensors.size() + 1);
  std::vector<Array> packed;
  for (std::size_t t = 0; t < tensors.size(); ++t) {
    std::optional<Region> part = packed_part(*this, t, groups);
    if (!part) {
      packed.emplace_back();
      continue;
    }
    const Array stored = array_of(tensors[t]->shape(), std::move(*part), tensors[t]->dtype, buffers[2 * t]);
    reader(*tensors[t], stored.region, stored.bytes());
    const bool is_widened = !packing->decodes_as_stored && is_narrow_float(stored.dtype);
    packed.push_back(is_widened ? as_f32(stored, buffers[2 * t + 1]) : stored);
  }

  const bool is_direct = groups == wanted && !is_transposed;
  const Array weight = is_direct ? Array{shape, groups, shape_of(groups), DType::f32, out.data()}
                                 : array_of(shape, groups, DType::f32, buffers.back());
  try {
    scheme->encoding.decode(*packing, scheme->config, packed, weight);
  } catch (...) {
    throw Error(fmt::format("cannot decode {} ({}): {}", tensors.front()->name, scheme->credit, current_failure()));
  }
  if (is_direct) return;
  Shape strides = dense_strides(groups);
  if (is_transposed) {
    std::ranges::reverse(groups);
    std::ranges::reverse(strides);
  }
  const Runs runs(region, groups, region, strides);
  runs.copy(DType::f32, elements_of(weight.bytes(), DType::f32, runs.from_span()), out);
}

void orient(Parameter& weight, const std::vector<std::string>& dims) {
  if (!weight.encoded || weight.encoded->is_transposed || dims.size() != 2 ||
      weight.encoded->packing->dims != std::vector{dims[1], dims[0]})
    return;
  const auto turned = std::make_shared<Encoded>(*weight.encoded);
  turned->is_transposed = true;
  weight.encoded = turned;
  if (weight.source) weight.source = turned;
  std::ranges::reverse(weight.dims);
}

}  // namespace shardwright
