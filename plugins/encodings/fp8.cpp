// FP8 values, with one scale for each block, each output channel, or the whole tensor.
#include <array>

#include "fp8_keys.hpp"
#include "packed.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::encodings;

/// Rows and columns of a matrix that share a scale. 0 is all of them.
using Block = std::array<std::int64_t, 2>;

bool is_fp8(DType dtype) { return dtype == DType::f8_e4m3 || dtype == DType::f8_e5m2 || dtype == DType::f8_e4m3fnuz; }

/// Scales multiply, even those called `weight_scale_inv`. Only GPTQModel's divide, and only it writes these keys.
bool divides(const Data& config) { return config.has("weight_scale_semantics") || config.has("weight_scale_method"); }

/// For each dim of the weight, what each index adds to the place of its scale.
std::vector<Shape> scale_offsets(const std::vector<PackedDim>& dims, const Array& scales, const Array& weight) {
  std::vector<Shape> offsets;
  for (const std::int64_t size : weight.shape) offsets.emplace_back(size);
  std::int64_t stride = 1;
  for (std::size_t d = scales.shape.size(); d-- > 0; stride *= scales.shape[d]) {
    const PackedDim along = dims[d];
    if (along.dim == PackedDim::nothing) continue;
    for (std::int64_t& offset : offsets[along.dim] = places(weight, along.dim, scales, d, along.elements))
      offset *= stride;
  }
  return offsets;
}

/// The tensors of a packing are the values, the scales, zero points if there are any, and scales for activations.
class Fp8 : public Encoding {
 public:
  /// `usual` is the block if neither the config nor the stored scales say.
  explicit Fp8(KnownKeys keys, Block usual = {0, 0}) : keys_(std::move(keys)), usual_(usual) {}

  std::optional<TensorHeader> weight_in(const TensorHeader& stored, const Data& /*config*/) const override {
    const Holds held = held_by(stored);
    const bool is_scale = held == Holds::weight_scales || held == Holds::activation_scales;
    return is_fp8(stored.dtype) && stored.shape.size() >= 2 && !is_scale ? std::optional(stored) : std::nullopt;
  }

  std::optional<Packing> packing(const TensorHeader& weight, const Data& config, const Find& stored) const override {
    if (!stored && is_exempt(weight.name, config)) return std::nullopt;
    Packing::Tensor values{{weight.name, stored ? weight.dtype : DType::f8_e4m3, weight.shape}, {}};
    for (int d = 0; d < std::ssize(weight.shape); ++d) values.dims.push_back({d});
    std::vector<Packing> offered;
    for (const Block& block : blocks_in(config))
      offered.push_back({{values, scales_for(values, block, config, stored)}});
    Packing packing = fitting(offered, stored);
    if (!stored) return packing;
    if (const auto zeros = stored(weight.name + "_zero_point"); zeros && is_fp8(zeros->dtype)) {
      const Packing::Tensor scales = packing.tensors[1];
      packing.tensors.push_back({{zeros->name, zeros->dtype, scales.header.shape}, scales.dims});
    }
    // Activations are run as f32, but their scales go where the weight goes.
    const std::string stem = renamed(weight.name, "weight", "").value_or(weight.name + "_");
    for (const char* ending : {"input_scale", "input_scale_ub", "activation_scale", "output_scale"}) {
      if (const auto found = stored(stem + ending); found && !is_fp8(found->dtype))
        packing.tensors.push_back({*found, std::vector<PackedDim>(found->shape.size())});
    }
    return packing;
  }

  void decode(const Packing& packing, const Data& config, const std::vector<Array>& packed,
              const Array& weight) const override {
    const std::vector<Shape> offsets = scale_offsets(packing.tensors[1].dims, packed[1], weight);
    const bool has_zeros = packed.size() > 2 && is_fp8(packing.tensors[2].header.dtype);
    const float* zeros = has_zeros ? packed[2].floats().data() : nullptr;
    const float* scales = packed[1].floats().data();
    const bool is_inverse = divides(config);
    const float* in = packed[0].floats().data();
    float* out = weight.floats().data();
    for (std::int64_t row = 0; row < count(weight.shape) / weight.shape.back(); ++row) {
      std::int64_t first = 0;
      std::int64_t rest = row;
      for (std::size_t d = offsets.size() - 1; d-- > 0; rest /= weight.shape[d])
        first += offsets[d][rest % weight.shape[d]];
      for (const std::int64_t offset : offsets.back()) {
        const float value = zeros != nullptr ? *in++ - zeros[first + offset] : *in++;
        *out++ = is_inverse ? value / scales[first + offset] : value * scales[first + offset];
      }
    }
  }

  std::optional<KnownKeys> known_keys() const override { return keys_; }
  Holds holds(const TensorHeader& stored) const override { return held_by(stored); }

 private:
  static std::optional<Block> block_from(const Data& sizes) {
    const Data::List& both = sizes.as_list();
    return both.size() == 2 ? std::optional(Block{both[0].as_count(), both[1].as_count()}) : std::nullopt;
  }

  /// compressed-tensors gives one for each of its groups of modules.
  std::vector<Block> blocks_in(const Data& config) const {
    std::vector<Block> blocks;
    for (const auto& group : config["config_groups"].as_table()) {
      const Data& weights = group.second["weights"];
      if (weights.is_null()) continue;
      const std::string strategy = weights.text("strategy");
      const Block by_strategy = strategy == "group"     ? Block{1, weights.at("group_size").as_count()}
                                : strategy == "channel" ? Block{1, 0}
                                                        : usual_;
      blocks.push_back(block_from(weights["block_structure"]).value_or(by_strategy));
    }
    if (blocks.empty()) blocks.push_back(block_from(config["weight_block_size"]).value_or(usual_));
    return blocks;
  }

  static Packing::Tensor scales_for(const Packing::Tensor& values, Block block, const Data& config,
                                    const Find& stored) {
    const TensorHeader& weight = values.header;
    const std::size_t row_dim = weight.shape.size() - 2;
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
      scales.header.shape[d] = size == 0 ? 1 : ceil_divide(weight.shape[d], size);
      scales.dims[d] = size == 0 ? PackedDim{} : PackedDim{static_cast<int>(d), size};
    }
    // Dims of size 1 at the end may be left off.
    while (found && scales.dims.size() > found->shape.size() && scales.dims.back() == PackedDim{}) {
      scales.dims.pop_back();
      scales.header.shape.pop_back();
    }
    return scales;
  }

  KnownKeys keys_;
  Block usual_;
};

class ModelOpt final : public Fp8 {
 public:
  ModelOpt() : Fp8(modelopt_keys()) {}

  std::vector<std::string> files() const override { return {"hf_quant_config.json"}; }
  Data config_from(const Data& file) const override { return file.has("quantization") ? file["quantization"] : file; }
};

}  // namespace

SHARDWRIGHT_PLUGIN("fp8", registry) {
  registry.add<Fp8>("fp8", fp8_keys());
  registry.add<Fp8>("compressed-tensors", compressed_tensors_keys());
  registry.add<Fp8>("fbgemm_fp8", fbgemm_keys(), Block{1, 0});
  registry.add<ModelOpt>("modelopt");
}
