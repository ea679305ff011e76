// A way to store a weight as several packed tensors. Any layer's weight may have one, and no layer knows of it.
//
//   SHARDWRIGHT_PLUGIN("my_encoding", registry) { registry.add<MyEncoding>("my_quant_method"); }
#pragma once

#include <functional>
#include <optional>
#include <shardwright/extension.hpp>
#include <shardwright/kernel.hpp>
#include <shardwright/known_keys.hpp>
#include <string>
#include <vector>

namespace shardwright {

struct TensorHeader {
  std::string name;
  DType dtype = DType::f32;
  Shape shape{};
  /// Of a stored vector of at most 8 integers, such as a weight's shape, when `Encoding::Find` gives it.
  std::vector<std::int64_t> values{};

  bool operator==(const TensorHeader&) const = default;
};

/// How one dim of a packed tensor runs along the weight: `stored` of its indices for every `elements` of the weight's
/// dim `dim`. The host derives the units of every cut from this.
struct PackedDim {
  /// For a dim that every shard has whole.
  static constexpr int nothing = -1;

  int dim = nothing;
  std::int64_t elements = 1;
  std::int64_t stored = 1;

  bool operator==(const PackedDim&) const = default;
};

/// How far rounding to nearest can take a value x: by `of_value` × |x|, or by `of_largest` × the largest magnitude in
/// its group, whichever is more, and then by the last two terms. `check` judges a quantisation by this.
struct Rounding {
  float of_value = 0;
  float of_largest = 0;
  /// The sizes of a group along the weight's last dims; 0 is all of a dim.
  Shape group{};
  /// These are for scales that are too small for their own dtype. The first is × the tensor's largest magnitude.
  float of_tensor = 0;
  float absolute = 0;

  bool operator==(const Rounding&) const = default;
};

struct Packing {
  struct Tensor {
    TensorHeader header;
    /// One for each of its dims.
    std::vector<PackedDim> dims;
    /// It comes from calibration, and not from the weight.
    bool is_for_activations = false;

    bool operator==(const Tensor&) const = default;
  };

  std::vector<Tensor> tensors;
  /// If the encoding lays a matrix out by its meaning, however the layer would store it: {"out", "in"}.
  std::vector<std::string> dims{};
  /// The weight's, if the stored tensors together show another than `weight_in` could tell from one of them.
  Shape shape{};
  /// Whether the decoded weight includes a scale that the quantised model applies to the layer's input.
  bool includes_input_scale = false;
  /// Whatever the encoding found out about this weight, and wants back when it decodes or encodes.
  Data attributes{};
  /// Set if the encoding can write it.
  std::optional<Rounding> rounding{};
  /// Whether `decode` takes the tensors in their stored dtypes, and a region with any edges. That spares the host a
  /// pass over the values, and the rest of each group. Tensors for activations then come with no data.
  bool decodes_as_stored = false;

  bool operator==(const Packing&) const = default;
};

/// Writes one packing, a box of the weight at a time. A box has one index along all but the last two dims.
struct Packer {
  /// A scale that serves more than a box can hold.
  struct Common {
    /// Each index along this many of the weight's first dims has its own.
    std::size_t leading_dims = 0;
    /// Whether it also serves the weights that are fused with this one.
    bool is_shared = false;
  };

  /// Along the weight's last dims, what a box's sizes must be multiples of, beside the `elements` of the packing's
  /// dims. 0 is all of a dim.
  Shape box{};
  std::optional<Common> common{};
  /// Fills the matching parts of the packing's tensors, in their stored dtypes, except those for activations. `weight`
  /// is finite, and is f32, bf16 or f16. `largest` is the largest magnitude that the common scale serves. Called from
  /// several threads at once.
  std::function<void(const Array& weight, float largest, const std::vector<Array>& packed)> pack{};
};

/// What `--quantise NAME` writes.
struct NamedScheme {
  /// A `quantization_config` that leaves no weight plain.
  Data config;
  /// A weight stays plain unless this divides the number of its inputs.
  std::int64_t input_multiple = 1;
  /// For the account, if the result is not quite what the name says.
  std::string remark{};
};

/// It is registered under the `quant_method` that it reads; `config` is config.json's `quantization_config`.
class SHARDWRIGHT_API Encoding : public Extension {
 public:
  static constexpr std::string_view category = "encoding";

  /// The checkpoint's tensor of a name, if it has one.
  using Find = std::function<std::optional<TensorHeader>(const std::string& name)>;

  /// What a stored tensor is to a quantisation.
  enum class Holds {
    /// It is a plain tensor.
    nothing,
    /// A weight's quantised values.
    values,
    /// Scales, zeros or indices, without which a weight's values cannot be read.
    weight_scales,
    /// Scales for activations or the KV cache, which a plain model does without.
    activation_scales,
  };

  ~Encoding() override;

  /// The weight whose values a stored tensor holds. Nothing for scales, and for tensors that are not packed.
  virtual std::optional<TensorHeader> weight_in(const TensorHeader& stored, const Data& config) const = 0;
  /// The tensors that stand for a weight. For a model that is only a config, `stored` is empty, the host asks about
  /// every matrix in the blocks, and the answer is nothing for one that stays plain. Throws for an unknown variant.
  virtual std::optional<Packing> packing(const TensorHeader& weight, const Data& config, const Find& stored) const = 0;
  /// Fills `weight`, whose region ends on the edges of groups, from the matching parts of the packing's tensors.
  /// Floats of any type arrive as f32, and integers as they are stored. But see `Packing::decodes_as_stored`.
  virtual void decode(const Packing& packing, const Data& config, const std::vector<Array>& packed,
                      const Array& weight) const = 0;

  /// The keys of `config` that it understands; the host refuses any other. By default it judges `config` itself.
  virtual std::optional<KnownKeys> known_keys() const;
  /// Judged without a config. The host refuses values and weight scales that are in no packing, and leaves activation
  /// scales out when it dequantises. By default it knows the values that `weight_in` does.
  virtual Holds holds(const TensorHeader& stored) const;
  /// The JSON files beside config.json in which its writers describe a quantisation, and nothing else.
  virtual std::vector<std::string> files() const;
  /// One of those files as a `quantization_config`. The host supplies `quant_method` if that is left out.
  virtual Data config_from(const Data& file) const;
  /// The config, saying too that these weights are plain. By default it throws.
  virtual Data exempting(const Data& config, const std::vector<std::string>& weights) const;

  /// For a packing that has a `rounding`, and that outlives the result. Its first tensor holds the values. Otherwise it
  /// throws, and says why.
  virtual Packer packer(const Packing& packing, const Data& config) const;
  /// The sets among these weights that an engine loads into one matrix. By default there are none.
  virtual std::vector<std::vector<std::string>> fused(const std::vector<std::string>& weights) const;
  /// `name` is in lower case, with `-` for `_`. Nothing if it has no such scheme, as by default.
  virtual std::optional<NamedScheme> scheme(const std::string& name) const;
  /// The names to suggest.
  virtual std::vector<std::string> schemes() const;
};

}  // namespace shardwright
