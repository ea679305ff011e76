// FP8 values, with one scale for each block, each output channel, or the whole tensor.
#include <array>

#include "packed.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::encodings;

/// Rows and columns of a matrix that share a scale. 0 is all of them.
using Block = std::array<std::int64_t, 2>;

/// compressed-tensors describes its weights in groups of modules.
const Data& weights_in(const Data& config) {
  const Data::Table& groups = config["config_groups"].as_table();
  return groups.empty() ? config["weights"] : groups.front().second["weights"];
}

class Fp8 final : public Encoding {
 public:
  /// `usual` is the block if neither the config nor the stored scales say.
  explicit Fp8(Block usual) : usual_(usual) {}

  std::optional<TensorHeader> weight_in(const TensorHeader& stored, const Data& config) const override {
    require_floats(config);
    const bool is_fp8 =
        stored.dtype == DType::f8_e4m3 || stored.dtype == DType::f8_e5m2 || stored.dtype == DType::f8_e4m3fnuz;
    return is_fp8 && stored.shape.size() >= 2 ? std::optional(stored) : std::nullopt;
  }

  std::optional<Packing> packing(const TensorHeader& weight, const Data& config, const Find& stored) const override {
    require_floats(config);
    if (!stored && is_exempt(weight.name, config)) return std::nullopt;
    Packing::Tensor values{{weight.name, stored ? weight.dtype : DType::f8_e4m3, weight.shape}, {}};
    for (int d = 0; d < std::ssize(weight.shape); ++d) values.dims.push_back({d});
    Packing packing{{values, scales_for(values, config, stored)}};
    // Activations are run as f32, but their scales belong to the weight.
    for (const char* ending : {"input_scale", "input_scale_ub", "activation_scale"}) {
      const auto name = renamed(weight.name, "weight", ending);
      if (const auto found = name && stored ? stored(*name) : std::nullopt)
        packing.tensors.push_back({*found, std::vector<Along>(found->shape.size())});
    }
    return packing;
  }

  void decode(const Packing& packing, const Data& /*config*/, const std::vector<Array>& packed,
              const Array& weight) const override {
    // For each dim of the weight, what each index adds to the place of its scale.
    std::vector<Shape> offsets;
    for (const std::int64_t size : weight.shape) offsets.emplace_back(size);
    const Array& scales = packed[1];
    std::int64_t stride = 1;
    for (std::size_t d = scales.shape.size(); d-- > 0; stride *= scales.shape[d]) {
      const Along along = packing.tensors[1].dims[d];
      if (along.dim == Along::nothing) continue;
      for (std::int64_t& offset : offsets[along.dim] = places(weight, along.dim, scales, d, along.elements))
        offset *= stride;
    }
    const float* in = packed[0].floats().data();
    float* out = weight.floats().data();
    for (std::int64_t row = 0; row < count(weight.shape) / weight.shape.back(); ++row) {
      const float* of_row = scales.floats().data();
      std::int64_t rest = row;
      for (std::size_t d = offsets.size() - 1; d-- > 0; rest /= weight.shape[d])
        of_row += offsets[d][rest % weight.shape[d]];
      for (const std::int64_t offset : offsets.back()) *out++ = *in++ * of_row[offset];
    }
  }

 private:
  static void require_floats(const Data& config) {
    const std::string format = config.text("format", "float-quantized");
    if (!config.has("config_groups")) return;
    if (format != "float-quantized" && format != "naive-quantized") refuse(config, "format", "float-quantized");
    if (weights_in(config).text("type", "float") != "float") refuse(weights_in(config), "type", "float");
  }

  Block block_in(const Data& config) const {
    const Data& weights = weights_in(config);
    const Data& block = config.has("weight_block_size") ? config["weight_block_size"] : weights["block_structure"];
    if (block.as_list().size() == 2) return {block.as_list()[0].as_count(), block.as_list()[1].as_count()};
    if (weights.text("strategy") == "group") return {1, weights.at("group_size").as_count()};
    return weights.text("strategy") == "channel" ? Block{1, 0} : usual_;
  }

  /// Despite its name, `weight_scale_inv` multiplies too.
  Packing::Tensor scales_for(const Packing::Tensor& values, const Data& config, const Find& stored) const {
    const TensorHeader& weight = values.header;
    const std::size_t row_dim = weight.shape.size() - 2;
    Block block = block_in(config);
    Packing::Tensor scales{
        {weight.name + (config.has("weight_block_size") ? "_scale_inv" : "_scale"), DType::f32, weight.shape},
        values.dims};
    std::optional<TensorHeader> found;
    for (const char* ending : {"_scale", "_scale_inv"}) found = found || !stored ? found : stored(weight.name + ending);
    if (found) {
      scales.header = {found->name, found->dtype, weight.shape};
      if (block[1] == 0)
        block[0] = count(found->shape) == count(weight.shape) / std::max<std::int64_t>(1, weight.shape.back()) ? 1 : 0;
    }
    for (const std::size_t d : {row_dim, row_dim + 1}) {
      const std::int64_t size = block.at(d - row_dim);
      scales.header.shape[d] = size == 0 ? 1 : groups_of(weight.shape[d], size);
      scales.dims[d] = size == 0 ? Along{} : Along{static_cast<int>(d), size};
    }
    // Dims of size 1 at the end may be left off.
    while (found && scales.dims.size() > found->shape.size() && scales.dims.back() == Along{}) {
      scales.dims.pop_back();
      scales.header.shape.pop_back();
    }
    return scales;
  }

  Block usual_;
};

}  // namespace

SHARDWRIGHT_PLUGIN("fp8", registry) {
  registry.add<Fp8>("fp8", Block{0, 0});
  registry.add<Fp8>("compressed-tensors", Block{0, 0});
  registry.add<Fp8>("fbgemm_fp8", Block{1, 0});
}
