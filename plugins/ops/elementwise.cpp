// Functions of one element, and of two that broadcast.
#include <array>
#include <cmath>
#include <numbers>

#include "partial.hpp"
#include "shapes.hpp"
#include "vector_math.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::ops;

/// x × sigmoid(x × (a + b x²)) is SiLU, and both approximations of GELU.
struct Swish {
  float a;
  float b;
};
constexpr Swish silu{1, 0};
constexpr Swish tanh_gelu{1.5957691216F, 1.5957691216F * 0.044715F};
constexpr Swish quick_gelu{1.702F, 0};

/// In three short loops, whose turns overlap in the processor. As one, it takes four times as long on AMD's Zen.
VECTORISED void apply_swish(Swish f, const float* in, float* out, std::int64_t size) {
  constexpr std::int64_t stretch = 512;
  std::array<float, stretch> odds;  // NOLINT(*-member-init)
  for (; size > 0; size -= stretch, in += stretch, out += stretch) {
    const std::int64_t length = std::min(stretch, size);
    for (std::int64_t i = 0; i < length; ++i) odds[i] = -in[i] * (f.a + f.b * in[i] * in[i]);
    for (std::int64_t i = 0; i < length; ++i) odds[i] = exponential(odds[i]);
    // Results this small would slow the next product by turning subnormal.
    for (std::int64_t i = 0; i < length; ++i) out[i] = (odds[i] > 1e26F ? 0.0F : in[i]) / (1 + odds[i]);
  }
}

struct Function {
  std::string_view name;
  void (*apply)(const float* in, float* out, std::int64_t size);
  float (*slope)(float x);
  bool takes_only_positive = false;
};

template <const Swish& f>
constexpr Function swish(std::string_view name) {
  return {name, [](const float* in, float* out, std::int64_t size) { apply_swish(f, in, out, size); },
          [](float x) {
            const float s = 1 / (1 + std::exp(-x * (f.a + f.b * x * x)));
            return s + x * s * (1 - s) * (f.a + 3 * f.b * x * x);
          }};
}

template <float (*f)(float)>
void each(const float* in, float* out, std::int64_t size) {
  std::transform(in, in + size, out, f);
}

float normal_share(float x) { return 0.5F * std::erfc(-x / std::numbers::sqrt2_v<float>); }
float gelu(float x) { return x * normal_share(x); }
float relu(float x) { return x < 0 ? 0 : x; }
float relu_squared(float x) { return relu(x) * relu(x); }
float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }
float tangent(float x) { return std::tanh(x); }
float same(float x) { return x; }
float gelu_slope(float x) { return normal_share(x) + x * std::exp(-x * x / 2) * 0.39894228F; }
/// As torch's: beyond 20 it is x to the last bit, and e^x would soon overflow.
float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }
float softplus_root(float x) { return std::sqrt(softplus(x)); }

// By the names that transformers' configs use.
constexpr std::array functions{
    swish<silu>("silu"),
    swish<silu>("swish"),
    swish<tanh_gelu>("gelu_new"),
    swish<tanh_gelu>("gelu_fast"),
    swish<tanh_gelu>("gelu_pytorch_tanh"),
    swish<tanh_gelu>("gelu_python_tanh"),
    swish<tanh_gelu>("gelu_accurate"),
    swish<quick_gelu>("quick_gelu"),
    Function{"gelu", each<gelu>, gelu_slope},
    Function{"gelu_python", each<gelu>, gelu_slope},
    Function{"linear", each<same>, [](float /*x*/) { return 1.0F; }},
    Function{"sqrtsoftplus", each<softplus_root>, [](float x) { return sigmoid(x) / (2 * softplus_root(x)); }},
    Function{"relu", each<relu>, [](float x) { return x > 0 ? 1.0F : 0.0F; }},
    Function{"relu2", each<relu_squared>, [](float x) { return 2 * relu(x); }},
    Function{"sigmoid", each<sigmoid>, [](float x) { return sigmoid(x) * (1 - sigmoid(x)); }},
    Function{"tanh", each<tangent>, [](float x) { return 1 - tangent(x) * tangent(x); }},
};

float root(float x) { return std::sqrt(x); }
float logarithm(float x) { return std::log(x); }
float power_of_e(float x) { return std::exp(x); }
float inverse_root(float x) { return 1 / std::sqrt(x); }

// These are no activations, and each is an op of its own name.
constexpr std::array named_functions{
    Function{"exp", each<power_of_e>, power_of_e},
    Function{"softplus", each<softplus>, sigmoid},
    Function{"log", each<logarithm>, [](float x) { return 1 / x; }, true},
    Function{"sqrt", each<root>, [](float x) { return 0.5F / root(x); }, true},
    Function{"rsqrt", each<inverse_root>, [](float x) { return -0.5F * inverse_root(x) / x; }, true},
};

const Function& function_in(const Data& attributes) {
  const std::string name = attributes.text("function", "relu");
  if (const auto* found = std::ranges::find(functions, name, &Function::name); found != functions.end()) return *found;
  std::string known;
  for (const Function& function : functions) known += (known.empty() ? "" : ", ") + std::string(function.name);
  throw Error("the function `" + name + "` is not implemented",
              {.where = attributes["function"].origin(), .works = known});
}

class Unary final : public Op {
 public:
  /// Without a function of its own, the attribute `function` names one.
  explicit Unary(const Function* own = nullptr) : own_(own) {}

  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    function(attributes);
    return factors("...->...", inputs);
  }

  void compute(const Kernel& kernel) const override {
    constexpr std::int64_t row = 4096;
    const auto apply = function(kernel.attributes).apply;
    const std::span<float> in = kernel.inputs[0].floats();
    float* out = kernel.outputs[0].floats().data();
    for_rows(kernel, (std::ssize(in) + row - 1) / row, row, [&](std::int64_t r) {
      apply(in.data() + r * row, out + r * row, std::min(row, std::ssize(in) - r * row));
    });
  }

  bool gradient(const Kernel& kernel) const override {
    const auto slope = function(kernel.attributes).slope;
    std::ranges::transform(kernel.inputs[0].floats(), kernel.inputs[1].floats(), kernel.outputs[0].floats().begin(),
                           [&](float x, float incoming) { return slope(x) * incoming; });
    return true;
  }

  Example example(const Pick& pick) const override {
    Example example{{random_shape(pick, 0, 3)}};
    if (own_ == nullptr)
      example.attributes.set("function", functions.at(static_cast<std::size_t>(pick(0, functions.size() - 1))).name);
    if (function(example.attributes).takes_only_positive) example.positive = {0};
    return example;
  }

 private:
  const Function& function(const Data& attributes) const { return own_ != nullptr ? *own_ : function_in(attributes); }

  const Function* own_;
};

/// Clamps to `min` and `max`, then multiplies by `scale` and adds `shift`. Each is optional.
class Rescale final : public Op {
 public:
  Rescale() : Op("...->...") {}

  void compute(const Kernel& kernel) const override {
    const auto number = [&](const char* key, double otherwise) {
      return static_cast<float>(kernel.attributes.real(key, otherwise));
    };
    std::ranges::transform(
        kernel.inputs[0].floats(), kernel.outputs[0].floats().begin(),
        [least = number("min", -HUGE_VAL), most = number("max", HUGE_VAL), scale = number("scale", 1),
         shift = number("shift", 0)](float x) { return std::min(std::max(x, least), most) * scale + shift; });
  }

  /// Trainers fold it into a neighbouring kernel.
  Cost cost(const Kernel& /*kernel*/) const override { return {}; }
};

enum class Operator : std::uint8_t { add, subtract, multiply, divide };
constexpr std::array<std::string_view, 4> operator_names{"add", "subtract", "multiply", "divide"};

/// A step of 0 repeats an operand's one element.
VECTORISED void combine(Operator how, const float* a, std::int64_t a_step, const float* b, std::int64_t b_step,
                        float* out, std::int64_t size) {
  const auto loop = [&](auto f) __attribute__((always_inline)) {
    if (a_step == 1 && b_step == 1) {
      for (std::int64_t i = 0; i < size; ++i) out[i] = f(a[i], b[i]);
    } else {
      for (std::int64_t i = 0; i < size; ++i) out[i] = f(a[i * a_step], b[i * b_step]);
    }
  };
  if (how == Operator::add) loop(std::plus{});
  if (how == Operator::subtract) loop(std::minus{});
  if (how == Operator::multiply) loop(std::multiplies{});
  if (how == Operator::divide) loop(std::divides{});
}

class Binary : public Op {
 public:
  /// `usual` is what it does unless the attribute `function` says otherwise.
  explicit Binary(std::string_view usual) : Op("...,...->..."), usual_(usual) {}

  void compute(const Kernel& kernel) const override {
    const Array& a = kernel.inputs[0];
    const Array& b = kernel.inputs[1];
    const Shape& shape = kernel.outputs[0].shape;
    const std::span<float> out = kernel.outputs[0].floats();
    if (out.empty()) return;
    const Operator how = operator_in(kernel.attributes);
    const std::int64_t row = shape.empty() ? 1 : shape.back();
    const auto step = [](const Array& operand) { return operand.shape.empty() || operand.shape.back() == 1 ? 0 : 1; };
    const float* left = a.floats().data();
    const float* right = b.floats().data();
    for_rows(kernel, std::ssize(out) / row, row, [&](std::int64_t r) {
      combine(how, left + broadcast_offset(r * row, shape, a.shape), step(a),
              right + broadcast_offset(r * row, shape, b.shape), step(b), out.data() + r * row, row);
    });
  }

  bool gradient(const Kernel& kernel) const override {
    const Operator how = operator_in(kernel.attributes);
    const Array& incoming = kernel.inputs[2];
    for (const Array& output : kernel.outputs) std::ranges::fill(output.floats(), 0.0F);
    for (std::int64_t i = 0; i < count(incoming.shape); ++i) {
      const std::int64_t at_a = broadcast_offset(i, incoming.shape, kernel.inputs[0].shape);
      const std::int64_t at_b = broadcast_offset(i, incoming.shape, kernel.inputs[1].shape);
      const float a = kernel.inputs[0].floats()[at_a];
      const float b = kernel.inputs[1].floats()[at_b];
      const std::array<std::pair<float, float>, 4> slopes{{{1, 1}, {1, -1}, {b, a}, {1 / b, -a / (b * b)}}};
      kernel.outputs[0].floats()[at_a] += incoming.floats()[i] * slopes.at(static_cast<std::size_t>(how)).first;
      kernel.outputs[1].floats()[at_b] += incoming.floats()[i] * slopes.at(static_cast<std::size_t>(how)).second;
    }
    return true;
  }

  Cost cost(const Kernel& kernel) const override {
    Cost cost = Op::cost(kernel);
    const Operator how = operator_in(kernel.attributes);
    const bool scales = kernel.inputs[0].shape.empty() || kernel.inputs[1].shape.empty();
    if (how == Operator::add || how == Operator::subtract || scales) cost.kept.clear();
    return cost;
  }

  Example example(const Pick& pick) const override {
    const Shape shape = random_shape(pick, 0, 3);
    return {{random_broadcast(pick, shape), random_broadcast(pick, shape)}};
  }

 private:
  Operator operator_in(const Data& attributes) const {
    const auto* found = std::ranges::find(operator_names, attributes.text("function", usual_));
    require(found != operator_names.end(), "the function is none of add, subtract, multiply and divide");
    return static_cast<Operator>(found - operator_names.begin());
  }

  std::string_view usual_;
};

/// An addition that leaves two partial sums partial, so that one reduction serves both.
class Sum final : public Binary {
 public:
  Sum() : Binary("add") {}

  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    Signature signature = Binary::signature(inputs, attributes);
    signature.keeps_partial = true;
    return signature;
  }

  Inference infer(const Request& request) const override {
    // The larger of two sums is not the sum of the larger terms.
    const bool are_maxima = !request.inputs.empty() && request.inputs[0].spec.reduction == Reduction::max;
    return are_maxima ? Binary("add").infer(request) : Binary::infer(request);
  }
};

/// A product that leaves its first operand partial.
class Product final : public Binary {
 public:
  Product() : Binary("multiply") {}

  Inference infer(const Request& request) const override { return keeping_partial(Binary::infer(request), request, 0); }
};

/// xIELU(x, above, below, slope, edge), with four learnt numbers: slope × x, plus softplus(above) × x² where x is
/// positive, and else (slope + softplus(below)) × (e^min(x, edge) - 1 - x).
class Xielu final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& /*attributes*/) const override {
    require(inputs.size() == 5, "it takes five inputs");
    Signature signature{.inputs = {by_position(inputs[0])}, .outputs = {by_position(inputs[0])}};
    for (const Shape& shape : std::span(inputs).subspan(1)) {
      require(count(shape) == 1, "each input after the first must be one number");
      signature.inputs.push_back({shape, std::vector<Signature::Use>(shape.size())});
    }
    return signature;
  }

  void compute(const Kernel& kernel) const override {
    const auto number = [&](std::size_t input) { return kernel.inputs[input].floats()[0]; };
    std::ranges::transform(
        kernel.inputs[0].floats(), kernel.outputs[0].floats().begin(),
        [above = softplus(number(1)), below = number(3) + softplus(number(2)), slope = number(3), edge = number(4)](
            float x) { return slope * x + (x > 0 ? above * x * x : below * (std::expm1(std::min(x, edge)) - x)); });
  }

  Example example(const Pick& pick) const override { return {{random_shape(pick, 1, 3), {1}, {1}, {}, {}}}; }
};

}  // namespace

SHARDWRIGHT_PLUGIN("elementwise", registry) {
  registry.add<Unary>("elementwise_unary");
  for (const Function& function : named_functions) registry.add<Unary>(std::string(function.name), &function);
  for (const char* name : {"relu", "sigmoid", "silu", "tanh"})
    registry.add<Unary>(name, &function_in({{"function", name}}));
  registry.add<Rescale>("rescale");
  registry.add<Sum>("add_partial");
  registry.add<Product>("multiply_partial");
  registry.add<Xielu>("xielu");
  registry.add<Binary>("elementwise_binary", "add");
  for (const std::string_view name : operator_names) registry.add<Binary>(std::string(name), name);
}
