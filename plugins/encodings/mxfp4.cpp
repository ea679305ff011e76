// MXFP4, as gpt-oss stores its experts: 32 four-bit floats in 16 bytes, and a power of two for each such block.
#include <array>
#include <cmath>

#include "common_keys.hpp"
#include "module_names.hpp"
#include "packed.hpp"
#include "writing/packer.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::encodings;

constexpr std::int64_t block = 32;
constexpr int exponent_bias = 127;
constexpr std::array<float, 16> numbers{0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0F, -0.5, -1, -1.5, -2, -3, -4, -6};
constexpr Recipe recipe{{Quantiser::triton, e2m1_grid, DType::u8}};

/// The weight is [experts, in, out], and the blocks are [experts, out, in / 32, 16].
class Mxfp4 final : public Encoding {
 public:
  std::optional<TensorHeader> weight_in(const TensorHeader& stored, const Data& /*config*/) const override {
    const auto name = renamed(stored.name, "_blocks", "");
    if (!name) return std::nullopt;
    if (stored.shape.size() != 4) throw Error("it does not have the dims [experts, out, blocks, 16]");
    return TensorHeader{*name, DType::f32, {stored.shape[0], count(Shape{stored.shape[2], block}), stored.shape[1]}};
  }

  std::optional<Packing> packing(const TensorHeader& weight, const Data& config, const Find& stored) const override {
    const Shape& shape = weight.shape;
    if (shape.size() != 3 || shape[1] % block != 0 || (!stored && names_.is_exempt(weight.name, config)))
      return std::nullopt;
    const std::int64_t blocks = shape[1] / block;
    Packing packing{
        {{{weight.name + "_blocks", DType::u8, {shape[0], shape[2], blocks, block / 2}}, {{0}, {2}, {1, block}, {}}},
         {{weight.name + "_scales", DType::u8, {shape[0], shape[2], blocks}}, {{0}, {2}, {1, block}}}}};
    packing.rounding = rounding_of(recipe, packing, shape.size());
    return packing;
  }

  Packer packer(const Packing& packing, const Data& /*config*/) const override {
    return packer_for(recipe, packing, 3);
  }

  void decode(const Packing& /*packing*/, const Data& /*config*/, const std::vector<Array>& packed,
              const Array& weight) const override {
    const std::int64_t inputs = weight.shape[1];
    const std::int64_t outputs = weight.shape[2];
    const std::byte* pair = packed[0].data;
    const std::byte* exponent = packed[1].data;
    for (std::int64_t column = 0; column < weight.shape[0] * outputs; ++column) {
      float* out = weight.floats().data() + column / outputs * inputs * outputs + column % outputs;
      for (std::int64_t first = 0; first < inputs; first += block) {
        const float scale = std::ldexp(1.0F, std::to_integer<int>(*exponent++) - exponent_bias);
        for (std::int64_t i = first; i < first + block; i += 2) {
          const auto both = std::to_integer<std::size_t>(*pair++);
          out[i * outputs] = scale * numbers[both % numbers.size()];
          out[(i + 1) * outputs] = scale * numbers[both / numbers.size()];
        }
      }
    }
  }

  std::optional<KnownKeys> known_keys() const override { return common_keys(); }
  Holds holds(const TensorHeader& stored) const override { return held_by(stored); }
  Data exempting(const Data& config, const std::vector<std::string>& weights) const override {
    return with_unconverted(config, weights);
  }

 private:
  ModuleNames names_;
};

}  // namespace

SHARDWRIGHT_PLUGIN("mxfp4", registry) { registry.add<Mxfp4>("mxfp4"); }
