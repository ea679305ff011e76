// The gated delta rule (Yang, Kautz and Hatamizadeh, 2024). Each head has a memory [key, value], which fades and is
// corrected towards each token's value:
//   memory = exp(decay) × memory,    memory += strength × k ⊗ (v - k · memory),    y = q · memory
#include <array>
#include <cmath>
#include <cstring>

#include "heads.hpp"
#include "vector_math.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::ops;

// The values come first, so that their heads decide the cut and the keys' follow.
enum Input : std::uint8_t { values, keys, queries, strengths, decays, memories };

// A memory's columns do not affect each other. A strip of them stays in the first-level cache for a run of tokens, and
// its sums stay in registers.
using Lanes = float __attribute__((vector_size(32), aligned(4), may_alias));
constexpr std::int64_t lanes = 8;
constexpr std::int64_t strip_vectors = 4;
constexpr std::int64_t strip_width = lanes * strip_vectors;
constexpr std::int64_t run_tokens = 32;

/// What one head needs of a run of tokens: for each, a row of `width` in each of four tables.
struct Run {
  std::int64_t width;
  std::int64_t tokens = 0;
  std::vector<float> q, k, fade;
  /// k × fade, which reads the memory as it is before the token. One more row follows the last token's.
  std::vector<float> probe;
  std::array<float, run_tokens> strength{};

  explicit Run(std::int64_t key_width)
      : width(key_width), q(static_cast<std::size_t>((run_tokens + 1) * width)), k(q), fade(q), probe(q) {}
};

/// Scales a row to the length `length`.
VECTORISED void to_length(const float* in, float* out, std::int64_t size, float length, float epsilon) {
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (std::int64_t i = 0; i < size; ++i) squares += in[i] * in[i];
  const float scale = length / std::sqrt(squares + epsilon);
  for (std::int64_t i = 0; i < size; ++i) out[i] = in[i] * scale;
}

/// `decay` has `size` numbers, or one for all.
VECTORISED void set_fading(const float* decay, bool is_shared, const float* k, float* fade, float* probe,
                           std::int64_t size) {
  for (std::int64_t i = 0; i < (is_shared ? 1 : size); ++i) {
    // Less than this leaves nothing of the memory but subnormal numbers, which are slow.
    const float left = exponential(decay[i]);
    fade[i] = decay[i] < -40.0F ? 0.0F : left;
  }
  if (is_shared) std::fill_n(fade + 1, size - 1, fade[0]);
  for (std::int64_t i = 0; i < size; ++i) probe[i] = k[i] * fade[i];
}

/// Takes `strip` [key, strip_width] through the run. `rows` [token, strip_width] has the values, and gets the results.
/// One sweep for each token writes it, reads its result, and reads what the next token will correct.
VECTORISED void advance(const Run& run, float* strip, float* rows) {
  const std::int64_t width = run.width;
  auto* memory = reinterpret_cast<Lanes*>(strip);
  auto* row = reinterpret_cast<Lanes*>(rows);
  // std::array would drop the attributes of Lanes.
  Lanes recalled[strip_vectors]{};  // NOLINT(*-avoid-c-arrays)
  for (std::int64_t i = 0; i < width; ++i) {
    for (std::int64_t j = 0; j < strip_vectors; ++j) recalled[j] += memory[i * strip_vectors + j] * run.probe[i];
  }
  for (std::int64_t token = 0; token < run.tokens; ++token, row += strip_vectors) {
    Lanes change[strip_vectors]{};  // NOLINT(*-avoid-c-arrays)
    Lanes y[strip_vectors]{};       // NOLINT(*-avoid-c-arrays)
    for (std::int64_t j = 0; j < strip_vectors; ++j) {
      change[j] = (row[j] - recalled[j]) * run.strength[token];
      recalled[j] = Lanes{};
    }
    const std::int64_t first = token * width;
    const float* q = &run.q[first];
    const float* k = &run.k[first];
    const float* fade = &run.fade[first];
    const float* next = &run.probe[first + width];
    for (std::int64_t i = 0; i < width; ++i) {
      const float reads = q[i];
      const float writes = k[i];
      const float keeps = fade[i];
      const float recalls = next[i];
      for (std::int64_t j = 0; j < strip_vectors; ++j) {
        const Lanes now = memory[i * strip_vectors + j] * keeps + change[j] * writes;
        memory[i * strip_vectors + j] = now;
        y[j] += now * reads;
        recalled[j] += now * recalls;
      }
    }
    for (std::int64_t j = 0; j < strip_vectors; ++j) row[j] = y[j];
  }
}

/// Copies the first `columns` of each row. No more than a strip has.
void copy_rows(const float* from, std::int64_t from_stride, float* to, std::int64_t to_stride, std::int64_t rows,
               std::int64_t columns) {
  for (std::int64_t row = 0; row < rows; ++row, from += from_stride, to += to_stride) {
    // A fixed size needs no call.
    if (columns == strip_width) {
      std::memcpy(to, from, strip_width * sizeof(float));
    } else {
      std::copy_n(from, columns, to);
    }
  }
}

/// One thread's way through some heads.
class Recurrence {
 public:
  explicit Recurrence(const Kernel& kernel)
      : key_width_(kernel.inputs[memories].shape[2]),
        v_(kernel.inputs[values], kernel.inputs[memories].shape[3]),
        k_(kernel.inputs[keys], key_width_),
        q_(kernel.inputs[queries], key_width_),
        strength_(kernel.inputs[strengths], 1),
        decay_(kernel.inputs[decays], kernel.inputs[decays].global_shape[2] / v_.all),
        y_(kernel.outputs[0], v_.width),
        before_(kernel.inputs[memories].floats().data()),
        after_(kernel.outputs[1].floats().data()),
        scale_(static_cast<float>(kernel.attributes.real("scale", 1 / std::sqrt(static_cast<double>(key_width_))))),
        epsilon_(static_cast<float>(kernel.attributes.real("epsilon", 1e-6))),
        run_(key_width_),
        strips_((v_.width + strip_width - 1) / strip_width),
        memory_(static_cast<std::size_t>(strips_ * key_width_ * strip_width + lanes)) {}

  void run_head(std::int64_t batch, std::int64_t head) {
    const std::int64_t key_head =
        std::ranges::find(k_.numbers, v_.numbers[head] / (v_.all / k_.all)) - k_.numbers.begin();
    require(key_head < std::ssize(k_.numbers), "a rank lacks the key head of one of its value heads");
    const std::int64_t start = (batch * std::ssize(v_.numbers) + head) * key_width_ * v_.width;
    for (std::int64_t s = 0; s < strips_; ++s)
      copy_rows(before_ + start + s * strip_width, v_.width, strip(s), strip_width, key_width_, columns(s));
    for (std::int64_t first = 0; first < v_.tokens; first += run_tokens) {
      read_run(batch, first, head, key_head);
      for (std::int64_t s = 0; s < strips_; ++s) {
        std::array<float, run_tokens * strip_width> rows{};
        const std::int64_t column = s * strip_width;
        copy_rows(v_.at(batch, first, head) + column, v_.stride(), rows.data(), strip_width, run_.tokens, columns(s));
        advance(run_, strip(s), rows.data());
        copy_rows(rows.data(), strip_width, y_.at(batch, first, head) + column, y_.stride(), run_.tokens, columns(s));
      }
    }
    for (std::int64_t s = 0; s < strips_; ++s)
      copy_rows(strip(s), strip_width, after_ + start + s * strip_width, v_.width, key_width_, columns(s));
  }

 private:
  void read_run(std::int64_t batch, std::int64_t first, std::int64_t head, std::int64_t key_head) {
    run_.tokens = std::min(run_tokens, v_.tokens - first);
    for (std::int64_t i = 0; i < run_.tokens; ++i) {
      const std::int64_t row = i * key_width_;
      to_length(q_.at(batch, first + i, key_head), &run_.q[row], key_width_, scale_, epsilon_);
      to_length(k_.at(batch, first + i, key_head), &run_.k[row], key_width_, 1, epsilon_);
      set_fading(decay_.at(batch, first + i, head), decay_.width == 1, &run_.k[row], &run_.fade[row], &run_.probe[row],
                 key_width_);
      run_.strength[i] = *strength_.at(batch, first + i, head);
    }
  }

  std::int64_t columns(std::int64_t s) const { return std::min(strip_width, v_.width - s * strip_width); }

  /// No vector of it straddles two cache lines.
  float* strip(std::int64_t s) {
    const auto past = std::bit_cast<std::uintptr_t>(memory_.data()) / sizeof(float) % lanes;
    return memory_.data() + (lanes - past) + s * key_width_ * strip_width;
  }

  std::int64_t key_width_;
  Heads v_, k_, q_, strength_, decay_, y_;
  const float* before_;
  float* after_;
  float scale_;
  float epsilon_;
  Run run_;
  std::int64_t strips_;
  std::vector<float> memory_;
};

/// v, k, q [batch, tokens, heads × width], strength [batch, tokens, heads], decay (a logarithm, for each head or for
/// each feature of its key), memory [batch, heads, key, value] → y, the memory after the last token. Keys are first
/// scaled to the length 1, and queries to `scale`. Several value heads may share a key head.
class DeltaRule final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& /*attributes*/) const override {
    Signature rule = factors("b _t _v, b _t _k, b _t _k, b _t h, b _t _d, b h _m _n -> b _t _v, b h _m _n", inputs);
    const Shape& memory = inputs[memories];
    const std::int64_t heads = memory[1];
    require(heads > 0 && memory[2] > 0 && memory[3] > 0, "the memory is empty");
    const std::int64_t key_heads = inputs[keys][2] / memory[2];
    require(inputs[values][2] == heads * memory[3] && key_heads > 0 && key_heads * memory[2] == inputs[keys][2] &&
                heads % key_heads == 0,
            "the operands do not consist of whole groups of heads");
    require(inputs[decays][2] == heads || inputs[decays][2] == heads * memory[2],
            "the decay must be given for each head, or for each feature of its key");
    const Signature::Use head{rule.inputs[strengths].dims[2].factor, heads};
    for (const Input input : {values, strengths, decays}) rule.inputs[input].dims[2] = head;
    rule.outputs[0].dims[2] = rule.inputs[memories].dims[1] = rule.outputs[1].dims[1] = head;
    rule.inputs[keys].dims[2] = rule.inputs[queries].dims[2] = {head.factor, key_heads, true};
    return rule;
  }

  void compute(const Kernel& kernel) const override {
    const Shape& memory = kernel.inputs[memories].shape;
    if (count(memory) == 0) return;
    const auto work = [&](Range share) {
      Recurrence recurrence(kernel);
      for (std::int64_t item = share.begin; item < share.end; ++item)
        recurrence.run_head(item / memory[1], item % memory[1]);
    };
    const Range all{0, memory[0] * memory[1]};
    count(memory) * kernel.inputs[values].shape[1] < 32768 ? work(all) : kernel.parallel(all.end, work);
  }

  /// Each token reads the memory twice and writes it once. A trainer recomputes the memories from the operands.
  Cost cost(const Kernel& kernel) const override {
    Cost cost = Op::cost(kernel);
    cost.flops = 6 * static_cast<double>(count(kernel.inputs[values].shape)) *
                 static_cast<double>(kernel.inputs[memories].shape[2]);
    cost.kept = {values, keys, queries, strengths, decays};
    return cost;
  }

  Example example(const Pick& pick) const override {
    const std::int64_t key_heads = pick(1, 3);
    const Shape memory{pick(1, 3), key_heads * pick(1, 3), pick(1, 3), pick(1, 3)};
    const auto rows = [&, tokens = pick(1, 4)](std::int64_t width) { return Shape{memory[0], tokens, width}; };
    const Shape key = rows(key_heads * memory[2]);
    const Shape decay = rows(memory[1] * (pick(0, 1) == 1 ? memory[2] : 1));
    return {{rows(memory[1] * memory[3]), key, key, rows(memory[1]), decay, memory}};
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("delta_rule", registry) { registry.add<DeltaRule>("delta_rule"); }
