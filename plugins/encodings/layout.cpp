#include "layout.hpp"

#include <numeric>

#include "packed.hpp"

namespace shardwright::encodings {
namespace {

using Tensor = Packing::Tensor;

/// How a stream of fields runs along a dim of the weight, and how many of `dtype` it takes.
void pack_along(Tensor& tensor, std::size_t d, std::int64_t bits) {
  const std::int64_t room = bits_of(tensor.header.dtype);
  // Safetensors counts 4-bit floats one by one, but they come in bytes.
  const std::int64_t unit = std::lcm(bits, std::max<std::int64_t>(room, 8));
  tensor.dims[d] = {static_cast<int>(d), unit / bits, unit / room};
  tensor.header.shape[d] = ceil_divide(checked_multiply(tensor.header.shape[d], bits), room);
}

Tensor whole_tensor(TensorHeader header) {
  std::vector<PackedDim> dims(header.shape.size());
  return {std::move(header), std::move(dims)};
}

/// Writers add and leave off dims of size 1 as they please. `tensor` stays as it is if more than that differs.
void take_shape(Tensor& tensor, const Shape& found) {
  const Shape& own = tensor.header.shape;
  if (own.size() == found.size()) return;
  std::vector<PackedDim> dims;
  std::size_t d = 0;
  for (const std::int64_t size : found) {
    while (d < own.size() && own[d] == 1 && size != 1) ++d;
    const bool is_own = d < own.size() && own[d] == size;
    if (!is_own && size != 1) return;
    dims.push_back(is_own ? tensor.dims[d++] : PackedDim{});
  }
  if (count(own) != count(found)) return;
  tensor.header.shape = found;
  tensor.dims = std::move(dims);
}

class Laying {
 public:
  Laying(const Layout& layout, const TensorHeader& weight, const Encoding::Find& stored)
      : layout_(layout),
        form_(layout.form),
        name_(weight.name),
        stem_(renamed(name_, "weight", "").value_or(name_ + "_")),
        stored_(stored),
        packing_{.tensors = {}, .dims = layout.dims, .shape = weight.shape, .decodes_as_stored = true} {}

  Packing packing() && {
    add_values();
    add_scales();
    add_zeros();
    add_global();
    add_by_column();
    if (layout_.has_shape) {
      const auto found = find(name_ + "_shape");
      const DType dtype = found && found->dtype == DType::i32 ? DType::i32 : DType::i64;
      form_.shape = add(whole_tensor({name_ + "_shape", dtype, {std::ssize(shape())}, shape()}));
    }
    add_for_activations();
    packing_.attributes = attributes_of(form_);
    return std::move(packing_);
  }

 private:
  const Shape& shape() const { return packing_.shape; }
  std::size_t last() const { return shape().size() - 1; }
  std::size_t packed_dim() const { return last() - (form_.packs_columns ? 1 : 0); }

  std::optional<TensorHeader> find(const std::string& name) const { return stored_ ? stored_(name) : std::nullopt; }

  std::optional<TensorHeader> find_first(std::initializer_list<std::string> names) const {
    for (const std::string& name : names) {
      if (auto found = find(name)) return found;
    }
    return std::nullopt;
  }

  std::size_t add(Tensor tensor) {
    packing_.tensors.push_back(std::move(tensor));
    return packing_.tensors.size() - 1;
  }

  /// The last word of a row may not be full, and then only the stated shape tells.
  void take_weight_shape(const TensorHeader& values, DType dtype) {
    packing_.shape = values.shape;
    if (!form_.is_packed) return;
    std::int64_t& size = packing_.shape[packed_dim()];
    size = checked_multiply(size, bits_of(dtype)) / form_.bits;
    const auto stated = layout_.has_shape ? find(name_ + "_shape") : std::nullopt;
    if (stated && stated->values.size() == shape().size() && stated->values[packed_dim()] > 0)
      size = stated->values[packed_dim()];
  }

  void add_values() {
    TensorHeader header{name_ + layout_.value_ending, layout_.value_dtype};
    if (const auto found = find(header.name); found && found->shape.size() == shape().size()) {
      const bool is_e2m1 = form_.is_float && form_.bits == 4;
      if (is_e2m1 ? found->dtype == DType::u8 || found->dtype == DType::i8 || found->dtype == DType::f4
                  : is_fp8(header.dtype) && is_fp8(found->dtype))
        header.dtype = found->dtype;
      take_weight_shape(*found, header.dtype);
    }
    header.shape = shape();
    Tensor values{header, {}};
    for (int d = 0; d < std::ssize(shape()); ++d) values.dims.push_back({d});
    if (form_.is_packed) pack_along(values, packed_dim(), form_.bits);
    add(std::move(values));
  }

  /// One element for each group.
  Tensor by_group(const std::string& name, DType dtype) const {
    Tensor tensor{{name, dtype, shape()}, {}};
    for (std::size_t d = 0; d <= last(); ++d) {
      const std::int64_t size = d + 1 < last() ? 1 : form_.group.at(d + 1 - last());
      tensor.header.shape[d] = size == 0 ? 1 : ceil_divide(shape()[d], size);
      // In activation order any column may be in any group, so every shard needs them all.
      const bool is_whole = size == 0 || (d == last() && layout_.has_order);
      tensor.dims.push_back(is_whole ? PackedDim{} : PackedDim{static_cast<int>(d), size});
    }
    return tensor;
  }

  void shape_like_scales(Tensor& tensor, const std::optional<TensorHeader>& found) const {
    const bool is_one = form_.group == std::array<std::int64_t, 2>{};
    if (found) {
      // Stacked matrices may share that one.
      if (is_one && count(found->shape) == 1) tensor = whole_tensor({tensor.header.name, tensor.header.dtype, {}});
      return take_shape(tensor, found->shape);
    }
    const std::size_t least = layout_.squeezes_scales ? 0 : is_one ? 1 : shape().size();
    while (tensor.dims.size() > least && tensor.dims.back() == PackedDim{} && tensor.header.shape.back() == 1) {
      tensor.dims.pop_back();
      tensor.header.shape.pop_back();
    }
  }

  void add_scales() {
    const auto found = find_first({name_ + layout_.scale_ending, name_ + "_scale", name_ + "_scale_inv",
                                   stem_ + "weight_scale", stem_ + "scale", stem_ + "qscale_weight"});
    Tensor scales = by_group(found ? found->name : name_ + layout_.scale_ending, layout_.scale_dtype);
    if (found) {
      const DType dtype = found->dtype;
      const bool is_exponent = dtype == DType::f8_e8m0 || (dtype == DType::u8 && layout_.scale_dtype != DType::f8_e4m3);
      const bool is_number = (is_convertible(dtype) || dtype == DType::f8_e4m3) && layout_.scale_dtype != DType::u8;
      if (is_exponent || is_number) scales.header.dtype = dtype;
      form_.has_power_scales = form_.has_power_scales || is_exponent;
    }
    shape_like_scales(scales, found);
    add(std::move(scales));
  }

  /// Older writers kept the zeros of a symmetric scheme, and did not pack any.
  void add_zeros() {
    const auto found = find(name_ + "_zero_point");
    if (!found && form_.is_symmetric) return;
    Tensor zeros = by_group(name_ + "_zero_point", form_.is_float ? DType::f8_e4m3 : DType::i8);
    const bool may_be_packed = form_.is_offset && form_.group[0] == 1;
    if (may_be_packed && (!found || found->dtype == DType::i32)) {
      zeros.header.dtype = DType::i32;
      pack_along(zeros, last() - 1, form_.bits);
    } else {
      if (found && (is_fp8(found->dtype) || is_convertible(found->dtype))) zeros.header.dtype = found->dtype;
      shape_like_scales(zeros, found);
    }
    form_.zeros = add(std::move(zeros));
  }

  /// One number, or one for each of the stacked matrices.
  Tensor by_matrix(const TensorHeader& header) const {
    Tensor tensor = whole_tensor(header);
    if (shape().size() > 2 && !header.shape.empty() && header.shape[0] == shape()[0]) tensor.dims[0] = {0};
    return tensor;
  }

  void add_global() {
    if (layout_.global_ending.empty()) return;
    TensorHeader header{name_ + layout_.global_ending, DType::f32, layout_.squeezes_scales ? Shape{} : Shape{1}};
    if (const auto found = find_first({header.name, stem_ + "weight" + layout_.global_ending})) {
      const bool is_by_matrix = shape().size() > 2 && !found->shape.empty() && found->shape[0] == shape()[0];
      header.name = found->name;
      if (count(found->shape) == (is_by_matrix ? shape()[0] : 1)) header.shape = found->shape;
    }
    form_.global = add(by_matrix(header));
  }

  void add_by_column() {
    const int dim = static_cast<int>(last());
    // Kernels want as many columns as make whole groups, which is why the order goes by groups.
    if (const std::int64_t group = form_.group[1]; layout_.has_order)
      form_.order = add({{name_ + "_g_idx", DType::i32, {shape().back()}}, {{dim, group, group}}});
    if (layout_.takes_input_factors && shape().size() == 2 && find(stem_ + "pre_quant_scale")) {
      form_.input_factors = add({{stem_ + "pre_quant_scale", DType::f32, {shape().back()}}, {{dim}}});
      packing_.includes_input_scale = true;
    }
  }

  /// Activations are run as f32, but their scales go where the weight goes.
  void add_for_activations() {
    const auto add_one = [&](const TensorHeader& header) {
      packing_.tensors[add(by_matrix(header))].is_for_activations = true;
    };
    if (!stored_) {
      for (const TensorHeader& one : layout_.for_activations) add_one({stem_ + one.name, one.dtype, one.shape});
      return;
    }
    for (const char* name : {"input_scale", "input_zero_point", "input_global_scale", "input_scale_ub",
                             "activation_scale", "output_scale", "output_zero_point", "output_global_scale"}) {
      if (const auto found = find(stem_ + name)) add_one({found->name, found->dtype, found->shape});
    }
  }

  const Layout& layout_;
  Form form_;
  std::string name_;
  /// What the names of the module's other tensors start with.
  std::string stem_;
  const Encoding::Find& stored_;
  Packing packing_;
};

}  // namespace

Packing packed_as(const Layout& layout, const TensorHeader& weight, const Encoding::Find& stored) {
  return Laying(layout, weight, stored).packing();
}

Layout fp8_layout(std::int64_t rows, std::int64_t columns) { return {.form = {.group = {rows, columns}}}; }

Layout microscaled_layout(std::int64_t bits, std::int64_t group) {
  return {.form = {.bits = bits, .is_packed = bits < 8, .group = {1, group}, .has_power_scales = true},
          .value_dtype = bits < 8 ? DType::u8 : DType::f8_e4m3,
          .scale_dtype = DType::u8};
}

Layout nvfp4_layout(std::int64_t group, const std::string& global_ending, bool global_divides) {
  return {.form = {.bits = 4, .is_packed = true, .group = {1, group}, .global_divides = global_divides},
          .value_dtype = DType::u8,
          .scale_dtype = DType::f8_e4m3,
          .global_ending = global_ending};
}

}  // namespace shardwright::encodings
