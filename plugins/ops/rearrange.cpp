// Ops that only move elements: transpose, reshape, split, concat and narrow.
#include <optional>

#include "shapes.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::ops;

/// Trainers do these by views, or inside a neighbouring kernel.
class Rearrangement : public Op {
 public:
  Cost cost(const Kernel& /*kernel*/) const override { return {}; }
};

/// Whether on every rank the indices of `inner`, cut by `own`, are among those that `cuts` give it of the whole dim.
bool lies_within(const Ranges& inner, const Cut& own, const std::vector<Cut>& cuts, std::int64_t size,
                 const Mesh& mesh) {
  std::vector<Axis> axes;
  for (const std::string& axis : own.axes) axes.push_back({axis, mesh.size(axis)});
  const Mesh group(std::move(axes));
  for (std::int64_t rank = 0; rank < group.ranks(); ++rank) {
    const Ranges wanted = select(inner, ranges_of({own}, count(inner), group, rank));
    if (intersect(wanted, ranges_of(cuts, size, group, rank)) != wanted) return false;
  }
  return true;
}

/// With shares in lowest terms, as a fused dim has them.
Grain grain_with(std::vector<Part> parts, std::int64_t rounds) {
  std::int64_t common = 0;
  for (const Part& part : parts) common = std::gcd(common, part.share);
  for (Part& part : parts) part.share /= common;
  const bool takes_turns = parts.size() > 1;
  return {std::move(parts), takes_turns ? rounds : 1};
}

class Transpose final : public Rearrangement {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    require(inputs.size() == 1, "it takes one input");
    Signature::Tensor out;
    for (const std::size_t d : order(inputs[0], attributes)) {
      out.shape.push_back(inputs[0][d]);
      out.dims.push_back({static_cast<int>(d)});
    }
    return {.inputs = {by_position(inputs[0])}, .outputs = {out}, .keeps_partial = true};
  }

  void compute(const Kernel& kernel) const override {
    const Shape& from = kernel.inputs[0].shape;
    const Shape& to = kernel.outputs[0].shape;
    Shape strides;
    for (const std::size_t d : order(from, kernel.attributes)) strides.push_back(product(from, d + 1, from.size()));
    const std::span<float> in = kernel.inputs[0].floats();
    const std::span<float> out = kernel.outputs[0].floats();
    for (std::int64_t i = 0; i < std::ssize(out); ++i) {
      std::int64_t offset = 0;
      std::int64_t rest = i;
      for (std::size_t d = to.size(); d-- > 0; rest /= to[d]) offset += rest % to[d] * strides[d];
      out[i] = in[offset];
    }
  }

  Backward backward(std::size_t /*inputs*/) const override { return {.saved = {}, .produced = {0}}; }

  std::vector<Shape> input_shapes(const std::vector<Shape>& /*saved*/, const Shape& incoming,
                                  const Data& attributes) const override {
    Shape shape(incoming.size());
    const std::vector<std::size_t> dims = order(incoming, attributes);
    for (std::size_t d = 0; d < dims.size(); ++d) shape[dims[d]] = incoming[d];
    return {shape};
  }

  Example example(const Pick& pick) const override {
    const Shape shape = random_shape(pick, 1, 4);
    Shape perm;
    for (std::int64_t d = 0; d < std::ssize(shape); ++d) perm.insert(perm.begin() + pick(0, d), d);
    return {{shape}, {{"perm", perm}}};
  }

 private:
  static std::vector<std::size_t> order(const Shape& shape, const Data& attributes) {
    std::vector<std::size_t> dims;
    for (const std::int64_t axis : attributes.at("perm").as_ints()) dims.push_back(dim_for(axis, shape));
    std::vector<std::size_t> all(shape.size());
    std::iota(all.begin(), all.end(), 0);
    require(std::ranges::is_permutation(dims, all), "`perm` must name each dim once");
    return dims;
  }
};

/// In `shape`, 0 copies the input's size and -1 is inferred.
class Reshape final : public Rearrangement {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    require(inputs.size() == 1, "it takes one input");
    const Shape& from = inputs[0];
    const Shape to = target(from, attributes);
    Signature signature{.inputs = {{from, std::vector<Signature::Use>(from.size())}},
                        .outputs = {{to, std::vector<Signature::Use>(to.size())}},
                        .keeps_partial = true};
    // Two dims that have as much before them begin at the same place, so equal fractions of them are the same elements.
    for (std::size_t a = 0; a < from.size(); ++a) {
      for (std::size_t b = 0; b < to.size(); ++b) {
        if (from[a] <= 1 || to[b] <= 1 || product(from, 0, a) != product(to, 0, b)) continue;
        signature.inputs[0].dims[a] = signature.outputs[0].dims[b] = {static_cast<int>(a)};
      }
    }
    return signature;
  }

  void compute(const Kernel& kernel) const override {
    std::ranges::copy(kernel.inputs[0].floats(), kernel.outputs[0].floats().begin());
  }

  Example example(const Pick& pick) const override {
    std::array<Shape, 2> shapes{Shape{1}, Shape{1}};
    for (const std::int64_t size : random_shape(pick, 1, 4)) {
      for (Shape& shape : shapes) (pick(0, 1) == 0 ? shape.back() : shape.emplace_back(1)) *= size;
    }
    if (pick(0, 2) == 0) std::ranges::reverse(shapes[1]);
    return {{shapes[0]}, {{"shape", shapes[1]}}};
  }

 private:
  static Shape target(const Shape& from, const Data& attributes) {
    Shape to = attributes.at("shape").as_ints();
    for (std::size_t d = 0; d < to.size(); ++d) {
      require(to[d] >= -1 && (to[d] != 0 || d < from.size()), "`shape` has a size that means nothing");
      if (to[d] == 0) to[d] = from[d];
    }
    require(std::ranges::count(to, -1) <= 1, "only one size can be inferred");
    if (const auto open = std::ranges::find(to, -1); open != to.end() && count(to) != 0)
      *open = count(from) / -count(to);
    require(count(to) == count(from) && std::ranges::count(to, -1) == 0,
            "`shape` has another number of elements than the input");
    return to;
  }
};

/// Into `num` equal parts, or by `sections`, which take turns `rounds` times.
class Split final : public Rearrangement {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    require(inputs.size() == 1, "it takes one input");
    const std::size_t axis = dim_for(attributes.integer("axis", 0), inputs[0]);
    Signature signature{{by_position(inputs[0], axis)}, {}};
    for (const std::int64_t size : sections(inputs[0][axis], attributes))
      signature.outputs.emplace_back(signature.inputs[0]).shape[axis] = size;
    return signature;
  }

  /// Factors would have the split dim gathered. But a fused weight is cut part by part, and then so is its output.
  /// A section may be one part, or several neighbours.
  Inference infer(const Request& request) const override {
    Inference inference = Op::infer(request);
    if (request.direction != Direction::forward) return inference;
    const Operand& input = request.inputs[0];
    const std::size_t axis = dim_for(request.attributes.integer("axis", 0), input.shape);
    const std::vector<Cut>& cuts = input.spec.dims[axis];
    const Grain wanted = grain_of(input.shape[axis], request.attributes);
    if (cuts.empty()) return inference;
    const Grain& fused = cuts[0].grain;
    Inference in_place = inference;
    in_place.inputs[0].spec.dims[axis] = cuts;
    for (std::size_t p = 0; p < wanted.parts.size(); ++p) {
      const Ranges section = part_ranges(wanted, input.shape[axis], p);
      // The usual case needs no look at each rank, which takes long where the parts take many turns.
      if (cuts.size() == 1 && p < fused.parts.size() && part_ranges(fused, input.shape[axis], p) == section) {
        in_place.outputs[p].spec.dims[axis] = {{cuts[0].axes, grain_with({fused.parts[p]}, 1)}};
        continue;
      }
      const std::optional<Grain> grain = grain_within(section, wanted.rounds, fused, input.shape[axis]);
      if (!grain) return inference;
      const Cut cut{cut_axes({{cuts}}), *grain};
      if (!lies_within(section, cut, cuts, input.shape[axis], request.mesh)) return inference;
      in_place.outputs[p].spec.dims[axis] = {cut};
    }
    return in_place;
  }

  void compute(const Kernel& kernel) const override {
    const Array& in = kernel.inputs[0];
    const std::size_t axis = dim_for(kernel.attributes.integer("axis", 0), in.shape);
    const Grain grain = grain_of(in.global_shape[axis], kernel.attributes);
    const Around around(in.shape, axis);
    const float* from = in.floats().data();
    for (std::size_t p = 0; p < kernel.outputs.size(); ++p) {
      const Ranges wanted = select(part_ranges(grain, in.global_shape[axis], p), kernel.outputs[p].region[axis]);
      const std::int64_t row = count(wanted) * around.inner;
      float* out = kernel.outputs[p].floats().data();
      for_rows(kernel, around.outer, row, [&](std::int64_t outer) {
        float* to = out + outer * row;
        for (const Range& range : wanted) {
          to = std::copy_n(from + (outer * around.size + local_index(in.region[axis], range.begin)) * around.inner,
                           range.size() * around.inner, to);
        }
      });
    }
  }

  Example example(const Pick& pick) const override {
    Shape shape = random_shape(pick, 1, 3);
    const std::int64_t axis = pick(0, std::ssize(shape) - 1);
    const std::int64_t rounds = pick(1, 2);
    Shape sizes = random_shape(pick, 2, 3);
    const bool are_equal = pick(0, 1) == 1;
    for (std::int64_t& size : sizes) size = rounds * (are_equal ? shape[axis] : size);
    shape[axis] = std::reduce(sizes.begin(), sizes.end());
    return {{shape}, {{"axis", axis}, {"sections", sizes}, {"rounds", rounds}}};
  }

 private:
  static Shape sections(std::int64_t size, const Data& attributes) {
    Shape sizes = attributes["sections"].as_ints();
    if (sizes.empty()) {
      const std::int64_t parts = attributes.at("num").as_count();
      require(parts <= size && parts <= 65536, "there are more parts than the dim can have");
      sizes.assign(static_cast<std::size_t>(parts), size / parts);
    }
    const std::int64_t rounds = attributes.has("rounds") ? attributes["rounds"].as_count() : 1;
    require(std::ranges::all_of(sizes, [&](std::int64_t part) { return part >= -1 && part <= size; }),
            "a section does not fit the dim");
    if (const auto open = std::ranges::find(sizes, -1); open != sizes.end())
      *open = size - std::reduce(sizes.begin(), sizes.end()) - 1;
    require(std::ranges::all_of(sizes, [&](std::int64_t part) { return part > 0 && part % rounds == 0; }) &&
                std::reduce(sizes.begin(), sizes.end()) == size,
            "the parts do not add up to the dim");
    return sizes;
  }

  /// How a section may lie if the dim is cut by `grain`: as the parts that make it up do. A section that has a piece of
  /// each round, as each head's keys are, may instead be dealt out as the rounds are.
  static std::optional<Grain> grain_within(const Ranges& section, std::int64_t rounds, const Grain& grain,
                                           std::int64_t size) {
    std::vector<Part> parts;
    std::int64_t covered = 0;
    for (std::size_t p = 0; p < grain.parts.size(); ++p) {
      const Ranges part = part_ranges(grain, size, p);
      if (part.empty() || intersect(part, section) != part) continue;
      parts.push_back(grain.parts[p]);
      covered += count(part);
    }
    if (covered == count(section)) return grain_with(std::move(parts), grain.rounds);
    if (rounds == 1 || grain.parts.size() > 1) return std::nullopt;
    const Part& all = grain.parts.front();
    return grain_with({all.units > 0 && count(section) % all.units == 0 ? all : Part{.units = rounds}}, 1);
  }

  static Grain grain_of(std::int64_t size, const Data& attributes) {
    std::vector<Dim> parts;
    for (const std::int64_t part : sections(size, attributes)) parts.push_back({part});
    return Dim::fused(parts, attributes.integer("rounds", 1)).grain;
  }
};

class Concat final : public Rearrangement {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    require(!inputs.empty(), "it takes at least one input");
    const std::size_t axis = dim_for(attributes.integer("axis", 0), inputs[0]);
    Signature signature{.inputs = {}, .outputs = {by_position(inputs[0], axis)}, .keeps_partial = true};
    std::int64_t& joined = signature.outputs[0].shape[axis] = 0;
    for (const Shape& shape : inputs) {
      require(shape.size() == inputs[0].size(), "the inputs have different numbers of dims");
      for (std::size_t d = 0; d < shape.size(); ++d)
        require(d == axis || shape[d] == inputs[0][d], "the inputs differ in a dim that is not joined");
      signature.inputs.push_back(by_position(shape, axis));
      joined += shape[axis];
    }
    return signature;
  }

  /// Inputs that are cut by heads, or part by part, over the same axes are the parts of a fused dim as they lie.
  Inference infer(const Request& request) const override {
    Inference inference = Op::infer(request);
    if (request.direction != Direction::forward) return inference;
    Operand& output = inference.outputs[0];
    const std::size_t axis = dim_for(request.attributes.integer("axis", 0), output.shape);
    const std::vector<Cut>& first = request.inputs[0].spec.dims[axis];
    std::vector<Part> parts;
    bool is_plain = true;
    for (const Operand& input : request.inputs) {
      const std::vector<Cut>& cuts = input.spec.dims[axis];
      if (cuts.size() != 1 || cuts[0].axes != first[0].axes || cuts[0].grain.rounds > 1) return inference;
      is_plain = is_plain && cuts[0].grain == Grain{};
      for (std::size_t p = 0; p < cuts[0].grain.parts.size(); ++p) {
        parts.push_back(cuts[0].grain.parts[p]);
        parts.back().share = count(part_ranges(cuts[0].grain, input.shape[axis], p));
        if (parts.back().share == 0) return inference;
      }
    }
    if (is_plain) return inference;
    output.spec.dims[axis] = {{first[0].axes, grain_with(std::move(parts), 1)}};
    for (std::size_t i = 0; i < request.inputs.size(); ++i)
      inference.inputs[i].spec.dims[axis] = request.inputs[i].spec.dims[axis];
    return inference;
  }

  void compute(const Kernel& kernel) const override {
    const std::size_t axis = dim_for(kernel.attributes.integer("axis", 0), kernel.outputs[0].shape);
    const Around around(kernel.outputs[0].shape, axis);
    float* to = kernel.outputs[0].floats().data();
    for (std::int64_t outer = 0; outer < around.outer; ++outer) {
      for (const Array& in : kernel.inputs)
        to = std::copy_n(in.floats().data() + outer * in.shape[axis] * around.inner, in.shape[axis] * around.inner, to);
    }
  }

  Example example(const Pick& pick) const override {
    const Shape shape = random_shape(pick, 1, 3);
    const std::int64_t axis = pick(0, std::ssize(shape) - 1);
    Example example{std::vector(static_cast<std::size_t>(pick(1, 3)), shape), {{"axis", axis}}};
    for (Shape& input : example.inputs) input[axis] = pick(1, 4);
    return example;
  }
};

/// The `length` indices from `start` along `axis`. By default it goes to the end.
class Narrow final : public Rearrangement {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    require(inputs.size() == 1, "it takes one input");
    const std::size_t axis = dim_for(attributes.at("axis").as_int(), inputs[0]);
    const std::int64_t start = attributes.integer("start", 0);
    require(start >= 0 && start < inputs[0][axis], "`start` is outside the dim");
    const std::int64_t length = attributes.integer("length", inputs[0][axis] - start);
    require(length > 0 && length <= inputs[0][axis] - start, "`length` does not fit the dim");
    Signature signature{{by_position(inputs[0], axis)}, {by_position(inputs[0], axis)}};
    signature.outputs[0].shape[axis] = length;
    signature.keeps_partial = true;
    return signature;
  }

  void compute(const Kernel& kernel) const override {
    const std::size_t axis = dim_for(kernel.attributes.at("axis").as_int(), kernel.inputs[0].shape);
    const Around around(kernel.inputs[0].shape, axis);
    const std::int64_t start = kernel.attributes.integer("start", 0);
    const std::int64_t row = kernel.outputs[0].shape[axis] * around.inner;
    for_rows(kernel, around.outer, row, [&](std::int64_t outer) {
      std::copy_n(kernel.inputs[0].floats().data() + (outer * around.size + start) * around.inner, row,
                  kernel.outputs[0].floats().data() + outer * row);
    });
  }

  Example example(const Pick& pick) const override {
    const Shape shape = random_shape(pick, 1, 3);
    const std::int64_t axis = pick(0, std::ssize(shape) - 1);
    const std::int64_t start = pick(0, shape[axis] - 1);
    return {{shape}, {{"axis", axis}, {"start", start}, {"length", pick(1, shape[axis] - start)}}};
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("rearrange", registry) {
  registry.add<Transpose>("transpose");
  registry.add<Reshape>("reshape");
  registry.add<Split>("split");
  registry.add<Concat>("concat");
  registry.add<Narrow>("narrow");
}
