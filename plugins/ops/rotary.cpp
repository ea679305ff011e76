// Rotary positions, and the keys of latent attention, which share theirs.
#include <cmath>

#include "heads.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::ops;

/// With the table `dynamic`, a sequence of more than its `length` has a larger base. This is the factor that each
/// frequency then has over the one before.
double dynamic_decay(const Kernel& kernel) {
  const Data& dynamic = kernel.attributes["dynamic"];
  if (dynamic.is_null()) return 1;
  const double excess =
      static_cast<double>(kernel.position + kernel.inputs[0].global_shape[1]) / dynamic.at("length").as_real() - 1;
  if (excess <= 0) return 1;
  // The keys in the cache were turned with another base.
  require(kernel.position == 0, "with the rotary scaling `dynamic`, decoding cannot go past max_position_embeddings");
  return std::pow(1 + dynamic.at("factor").as_real() * excess, -2 / (dynamic.at("width").as_real() - 2));
}

/// Which of a token's `axes` positions each of the frequencies follows. The `sections` lie end to end. If they take
/// turns, each but the first has every n-th frequency until it has its count, and the first has the rest.
Shape axes_followed(const Data& attributes, std::int64_t axes) {
  const std::int64_t frequencies = std::ssize(attributes["frequencies"].as_list());
  const Shape sections = attributes.at("sections").as_ints();
  Shape followed;
  if (attributes.flag("sections_take_turns")) {
    require(std::ssize(sections) >= axes, "there must be a section for each of a token's positions");
    for (std::int64_t i = 0; i < frequencies; ++i) followed.push_back(i / axes < sections[i % axes] ? i % axes : 0);
    return followed;
  }
  for (std::int64_t s = 0; s < std::ssize(sections); ++s)
    followed.insert(followed.end(), std::clamp<std::int64_t>(sections[s], 0, frequencies + 1), s % axes);
  if (std::ssize(followed) != frequencies) {
    throw Error("the sections must add up to the " + std::to_string(frequencies) + " rotary frequencies",
                {.where = attributes["sections"].origin()});
  }
  return followed;
}

/// Turns each head's elements i and i + n by position × frequency i, for n frequencies; the rest stay as they are.
/// With `interleaved` the pairs are 2i and 2i + 1. Both count from `start`. Past `short_length` tokens,
/// `long_frequencies` serve. `offset` is added to each position, and `inverse` turns the other way. With `clipped`,
/// a head of fewer than 2n elements pairs its own halves, and each element keeps the angle of its place in a full head.
/// A second input [batch, tokens, axes] gives each token several positions, in place of its number.
class Rotary final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    Signature signature = factors(inputs.size() == 2 ? "bsh,bs_a->bsh" : "bsh->bsh", inputs);
    if (inputs.size() == 2) {
      require(inputs[1][0] == inputs[0][0] && inputs[1][1] == inputs[0][1] && inputs[1][2] > 0,
              "each token must have its positions");
      axes_followed(attributes, inputs[1][2]);
    }
    const std::int64_t width = attributes.at("head_dim").as_count();
    const std::int64_t turned = 2 * std::ssize(attributes["frequencies"].as_list());
    require(
        inputs[0][2] % width == 0 && attributes.integer("start", 0) >= 0 &&
            attributes.integer("start", 0) <= width - (attributes.flag("clipped") ? std::min(turned, width) : turned) &&
            (!attributes.has("short_length") ||
             attributes["long_frequencies"].as_list().size() == attributes["frequencies"].as_list().size()),
        "the input does not consist of such heads");
    signature.inputs[0].dims[2].units = signature.outputs[0].dims[2].units = inputs[0][2] / width;
    return signature;
  }

  void compute(const Kernel& kernel) const override {
    const Heads in(kernel.inputs[0], kernel.attributes.at("head_dim").as_int());
    const Heads out(kernel.outputs[0], in.width);
    const bool is_long =
        kernel.position + kernel.inputs[0].global_shape[1] > kernel.attributes.integer("short_length", INT64_MAX);
    const double decay = dynamic_decay(kernel);
    std::vector<float> frequencies;
    for (const Data& one : kernel.attributes[is_long ? "long_frequencies" : "frequencies"].as_list())
      frequencies.push_back(static_cast<float>(one.as_real() * std::pow(decay, frequencies.size())));
    const auto gain = static_cast<float>(kernel.attributes.real("gain", 1));
    const auto offset = static_cast<float>(kernel.attributes.real("offset", 0));
    const float direction = kernel.attributes.flag("inverse") ? -1 : 1;
    const std::size_t half = frequencies.size();
    const std::size_t pairs = std::min(half, static_cast<std::size_t>(in.width / 2));
    const auto start = static_cast<std::size_t>(kernel.attributes.integer("start", 0));
    const std::size_t step = kernel.attributes.flag("interleaved") ? 2 : 1;
    const std::size_t apart = step == 2 ? 1 : pairs;
    const Shape tokens = kernel.inputs[0].indices(1);
    const Array* given = kernel.inputs.size() == 2 ? &kernel.inputs[1] : nullptr;
    require(given == nullptr || (!is_long && decay == 1),
            "given positions cannot go with a scaling that follows the length");
    const Shape followed = given != nullptr ? axes_followed(kernel.attributes, given->shape[2]) : Shape{};
    for_rows(kernel, in.tokens, kernel.inputs[0].shape[0] * in.stride(), [&](std::int64_t token) {
      std::vector<float> cosines(half);
      std::vector<float> sines(half);
      for (std::int64_t batch = 0; batch < kernel.inputs[0].shape[0]; ++batch) {
        for (std::size_t i = 0; i < half && (batch == 0 || given != nullptr); ++i) {
          const std::int64_t position =
              given != nullptr ? given->integers()[(batch * in.tokens + token) * given->shape[2] + followed[i]]
                               : kernel.position + tokens[token];
          // Rounded to f32 as transformers rounds it, which shows at large positions.
          const float angle = (static_cast<float>(position) + offset) * frequencies[i];
          cosines[i] = gain * std::cos(angle);
          sines[i] = direction * gain * std::sin(angle);
        }
        for (std::int64_t head = 0; head < std::ssize(in.numbers); ++head) {
          const float* x = in.at(batch, token, head);
          float* y = out.at(batch, token, head);
          std::copy_n(x, start, y);
          for (std::size_t i = 0, a = start; i < pairs; ++i, a += step) {
            const std::size_t j = step == 2 ? i : i + pairs - (i + pairs < half ? 0 : half);
            y[a] = x[a] * cosines[i] - x[a + apart] * sines[i];
            y[a + apart] = x[a + apart] * cosines[j] + x[a] * sines[j];
          }
          std::copy(x + start + 2 * pairs, x + in.width, y + start + 2 * pairs);
        }
      }
    });
  }

  Cost cost(const Kernel& kernel) const override { return {.elements = Op::cost(kernel).elements}; }

  Example example(const Pick& pick) const override {
    const std::int64_t width = pick(4, 5);
    Example example{{{pick(1, 3), pick(1, 6), width * pick(1, 4)}},
                    {{"head_dim", width},
                     {"frequencies", std::vector{1.0, 0.1}},
                     {"start", pick(0, width - 4)},
                     {"interleaved", pick(0, 1) == 1}}};
    if (pick(0, 1) == 0) return example;
    example.inputs.push_back({example.inputs[0][0], example.inputs[0][1], 2});
    example.ids[1] = 9;
    example.attributes.set("sections", Shape{1, 1});
    example.attributes.set("sections_take_turns", pick(0, 1) == 1);
    return example;
  }
};

/// Each head of the first input is [key, value], and the second is one more piece of key that all heads share.
/// Yields the heads' whole keys, and their values.
class LatentHeads final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    Signature signature = factors("b s h, b s _shared -> b s h, b s h", inputs);
    const std::int64_t heads = attributes.at("heads").as_count();
    const std::int64_t key = attributes.at("key_dim").as_count();
    require(inputs[0][2] % heads == 0 && inputs[0][2] / heads > key, "the input does not consist of such heads");
    signature.outputs[0].shape[2] = heads * (key + inputs[1][2]);
    signature.outputs[1].shape[2] = inputs[0][2] - heads * key;
    signature.inputs[0].dims[2].units = signature.outputs[0].dims[2].units = signature.outputs[1].dims[2].units = heads;
    return signature;
  }

  void compute(const Kernel& kernel) const override {
    const Array& both = kernel.inputs[0];
    const std::int64_t width = both.global_shape[2] / kernel.attributes.at("heads").as_int();
    const std::int64_t key = kernel.attributes.at("key_dim").as_int();
    const std::int64_t shared = kernel.inputs[1].shape[2];
    const float* from = both.floats().data();
    float* keys = kernel.outputs[0].floats().data();
    float* values = kernel.outputs[1].floats().data();
    for (std::int64_t token = 0; token < both.shape[0] * both.shape[1]; ++token) {
      for (std::int64_t head = 0; head < both.shape[2] / width; ++head, from += width) {
        keys = std::copy_n(kernel.inputs[1].floats().data() + token * shared, shared, std::copy_n(from, key, keys));
        values = std::copy(from + key, from + width, values);
      }
    }
  }

  Cost cost(const Kernel& kernel) const override { return {.elements = Op::cost(kernel).elements}; }

  Example example(const Pick& pick) const override {
    const std::int64_t heads = pick(1, 4);
    const Shape shared{pick(1, 3), pick(1, 4), pick(1, 3)};
    return {{{shared[0], shared[1], heads * pick(3, 4)}, shared}, {{"heads", heads}, {"key_dim", 2}}};
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("rotary", registry) {
  registry.add<Rotary>("rotary");
  registry.add<LatentHeads>("latent_heads");
}
