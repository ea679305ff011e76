// FP8 values with a scale for each block, each output channel or the whole tensor, and DeepSeek's FP4 experts.
#include <shardwright/text.hpp>

#include "fp8_keys.hpp"
#include "packed.hpp"
#include "scaled.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::encodings;

class Fp8 final : public Scaled {
 public:
  /// `usual` holds if the config gives no blocks.
  Fp8(KnownKeys keys, Layout usual) : keys_(std::move(keys)), usual_(std::move(usual)) {}

  std::optional<KnownKeys> known_keys() const override { return keys_; }
  Data exempting(const Data& config, const std::vector<std::string>& weights) const override {
    return with_unconverted(config, weights);
  }

 private:
  Quantiser quantiser() const override { return Quantiser::transformers; }

  /// DeepSeek-V4 keeps `expert_dtype` outside this config, so its FP4 is always on offer.
  std::vector<Layout> layouts(const TensorHeader& weight, const Data& config) const override {
    std::vector<Layout> all{stated(config)};
    const auto offer = [&](std::int64_t rows) {
      all.push_back(all.front());
      all.back().form.group = {rows, 0};
    };
    if (all.front().form.group[1] == 0) {
      offer(1 - all.front().form.group[0]);
      // Stacked, a gate and an up projection each keep their own scale.
      if (weight.shape.size() == 3 && weight.shape[1] > 2 && weight.shape[1] % 2 == 0) offer(weight.shape[1] / 2);
    }
    all.push_back(fp4());
    return all;
  }

  std::optional<Layout> layout_by_name(const TensorHeader& weight, const Data& config) const override {
    if (names().is_exempt(weight.name, config) || config["extra_config"][module_of(weight.name)].integer("bits", 8) > 8)
      return std::nullopt;
    const bool is_expert = weight.name.find(".experts.") != std::string::npos;
    return is_expert && lower(config.text("expert_dtype")) == "fp4" ? fp4() : stated(config);
  }

  Layout stated(const Data& config) const {
    Layout layout = usual_;
    if (const Data::List& block = config["weight_block_size"].as_list(); !block.empty()) {
      if (block.size() != 2) throw Error("`weight_block_size` is not two numbers");
      layout.form.group = {block[0].as_count(), block[1].as_count()};
      layout.scale_ending = "_scale_inv";
    }
    if (lower(config.text("scale_fmt")) == "ue8m0") {
      layout.form.has_power_scales = true;
      if (layout.scale_dtype == DType::f32) layout.scale_dtype = DType::f8_e8m0;
    }
    // Scales multiply, even those called `weight_scale_inv`. Only GPTQModel's divide, and only it writes these keys.
    layout.form.scales_divide = config.has("weight_scale_semantics") || config.has("weight_scale_method");
    if (config.text("activation_scheme") == "static") layout.for_activations = {{"input_scale"}};
    return layout;
  }

  static Layout fp4() {
    Layout layout = microscaled_layout(4);
    layout.value_dtype = DType::i8;
    layout.scale_dtype = DType::f8_e8m0;
    layout.scale_ending = "_scale_inv";
    return layout;
  }

  KnownKeys keys_;
  Layout usual_;
};

}  // namespace

SHARDWRIGHT_PLUGIN("fp8", registry) {
  Layout by_tensor = fp8_layout(0, 0);
  by_tensor.squeezes_scales = true;
  Layout microscaled = microscaled_layout(8);
  microscaled.scale_ending = "_scale_inv";
  registry.add<Fp8>("fp8", fp8_keys(), by_tensor);
  registry.add<Fp8>("fbgemm_fp8", fbgemm_keys(), fp8_layout(1, 0));
  registry.add<Fp8>("mxfp8", fp8_keys(), microscaled);
  add_compressed_tensors(registry);
  add_modelopt(registry);
}
