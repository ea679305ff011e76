// A norm whose features may lie on several ranks, in two halves. Between them the host combines a few sums for each
// token, and the features stay where they are.
#include <array>
#include <cmath>

#include "shapes.hpp"
#include "vector_math.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::ops;
using Cuts = std::vector<Cut>;

/// Each `width` features are normalised together. Sums are kept for each `piece`: of squares, and if `centred` of the
/// positive features and of the negative ones' sizes too. So no sum is below 0.
struct Groups {
  std::int64_t size;
  std::int64_t width;
  std::int64_t piece;
  std::int64_t moments;

  Groups(const Shape& x, const Data& attributes)
      : size(x[dim_for(-1, x)]),
        width(attributes.has("width") ? attributes["width"].as_count() : size),
        piece(attributes.has("piece") ? attributes["piece"].as_count() : width),
        moments(attributes.flag("centred") ? 3 : 1) {
    require(size > 0 && size % width == 0 && width % piece == 0,
            "the features must consist of groups of `width`, and those of pieces of `piece`");
  }

  Signature::Tensor sums_for(const Shape& x) const {
    Signature::Tensor sums = by_position(x, x.size() - 1);
    sums.shape.back() = size / piece;
    sums.shape.push_back(moments);
    sums.dims.emplace_back();
    return sums;
  }

  /// The pieces of every group that has one of these features.
  Ranges pieces_for(const Ranges& features) const {
    Ranges pieces;
    for (const Range& range : features) {
      const std::int64_t begin = range.begin / width * (width / piece);
      append(pieces, {pieces.empty() ? begin : std::max(begin, pieces.back().end),
                      (range.end + width - 1) / width * (width / piece)});
    }
    return pieces;
  }
};

/// Neighbouring features of one piece or group, all held here.
struct Run {
  std::int64_t number;
  std::int64_t local;
  std::int64_t size;
};

std::vector<Run> runs_of(const Ranges& features, std::int64_t width) {
  std::vector<Run> runs;
  std::int64_t local = 0;
  for (const Range& range : features) {
    for (std::int64_t at = range.begin; at < range.end; at += runs.back().size, local += runs.back().size)
      runs.push_back({at / width, local, std::min(range.end - at, width - at % width)});
  }
  return runs;
}

/// What each rank holds of a dim of `size`, along `axes`.
std::vector<Ranges> shares_of(const Cuts& cuts, std::int64_t size, const std::vector<std::string>& axes,
                              const Mesh& mesh) {
  std::vector<Axis> own;
  for (const std::string& axis : axes) own.push_back({axis, mesh.size(axis)});
  const Mesh group(std::move(own));
  std::vector<Ranges> shares;
  for (std::int64_t rank = 0; rank < group.ranks(); ++rank) shares.push_back(ranges_of(cuts, size, group, rank));
  return shares;
}

bool keep_whole(const std::vector<Ranges>& shares, std::int64_t width) {
  return std::ranges::all_of(shares, [&](const Ranges& share) {
    return std::ranges::all_of(share, [&](Range range) { return range.begin % width == 0 && range.end % width == 0; });
  });
}

/// Whether sums that are cut by `of_sums` are on every rank whose features need them.
bool serve(const Cuts& of_sums, const Cuts& of_features, const Groups& groups, const Mesh& mesh) {
  const std::vector<std::string> axes = cut_axes({{of_features}});
  for (const std::string& axis : cut_axes({{of_sums}})) {
    if (std::ranges::find(axes, axis) == axes.end()) return false;
  }
  return std::ranges::equal(
      shares_of(of_sums, groups.size / groups.piece, axes, mesh), shares_of(of_features, groups.size, axes, mesh),
      [&](const Ranges& pieces, const Ranges& features) { return pieces == groups.pieces_for(features); });
}

VECTORISED void add_moments(const float* x, std::int64_t size, float* sums, std::int64_t moments) {
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (std::int64_t i = 0; i < size; ++i) squares += x[i] * x[i];
  sums[0] += squares;
  if (moments == 1) return;
  float above = 0;
  float below = 0;
#pragma omp simd reduction(+ : above, below)
  for (std::int64_t i = 0; i < size; ++i) {
    above += x[i] > 0 ? x[i] : 0;
    below -= x[i] > 0 ? 0 : x[i];
  }
  sums[1] += above;
  sums[2] += below;
}

VECTORISED void standardise(const float* x, float* out, std::int64_t size, float mean, float inverse) {
  for (std::int64_t i = 0; i < size; ++i) out[i] = (x[i] - mean) * inverse;
}

Example grouped_example(const Pick& pick) {
  Shape x = random_shape(pick, 1, 3);
  const std::int64_t piece = pick(1, 3);
  const std::int64_t width = piece * pick(1, 3);
  x.back() = width * pick(1, 4);
  return {{x}, {{"width", width}, {"piece", piece}, {"centred", pick(0, 1) == 1}, {"epsilon", 0.1}}};
}

/// x [..., features] → sums [..., pieces, moments]. A rank gives 0 for what it lacks.
class NormSums final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    require(inputs.size() == 1, "it takes one input");
    return {{by_position(inputs[0])}, {Groups(inputs[0], attributes).sums_for(inputs[0])}};
  }

  /// By factors the sums are partial. They need not be if every group is whole, and cannot be if features are repeated.
  Inference infer(const Request& request) const override {
    Inference inference = Op::infer(request);
    if (request.direction != Direction::forward || request.inputs[0].spec.dims.back().empty()) return inference;
    const Groups groups(request.inputs[0].shape, request.attributes);
    const Cuts& cuts = request.inputs[0].spec.dims.back();
    std::vector<std::string> axes = cut_axes({{cuts}});
    const std::vector<Ranges> shares = shares_of(cuts, groups.size, axes, request.mesh);
    Spec& sums = inference.outputs[0].spec;
    const Part& part = cuts[0].grain.parts[0];
    const Cuts by_group{
        {axes, {{{1, groups.size / groups.width, part.leaders > 0 ? part.leaders : part.units, part.bundle}}}}};
    if (keep_whole(shares, groups.width) && serve(by_group, cuts, groups, request.mesh)) {
      sums.dims[sums.dims.size() - 2] = by_group;
      sums.partial.clear();
    } else if (sums.partial.empty() && keep_whole(shares, groups.piece)) {
      // A sum would count a KV head once for each rank that has it. The largest of its copies and zeros counts it once.
      std::ranges::sort(axes);
      sums.partial = axes;
      sums.reduction = Reduction::max;
    } else {
      return inference;
    }
    inference.inputs[0].spec.dims.back() = cuts;
    return inference;
  }

  void compute(const Kernel& kernel) const override {
    const Array& x = kernel.inputs[0];
    const Array& sums = kernel.outputs[0];
    const Groups groups(x.global_shape, kernel.attributes);
    std::vector<Run> runs = runs_of(x.region.back(), groups.piece);
    for (Run& run : runs) run.number = local_index(sums.region[x.shape.size() - 1], run.number);
    const std::int64_t row = sums.shape[x.shape.size() - 1] * groups.moments;
    const float* in = x.floats().data();
    float* out = sums.floats().data();
    std::ranges::fill(sums.floats(), 0.0F);
    for_rows(kernel, product(x.shape, 0, x.shape.size() - 1), x.shape.back(), [&](std::int64_t r) {
      for (const Run& run : runs) {
        add_moments(in + r * x.shape.back() + run.local, run.size, out + r * row + run.number * groups.moments,
                    groups.moments);
      }
    });
  }

  /// A trainer keeps x once, for both halves.
  Cost cost(const Kernel& kernel) const override { return {.elements = Op::cost(kernel).elements}; }
  Example example(const Pick& pick) const override { return grouped_example(pick); }
};

/// x, its sums → x with each group normalised
class NormBySums final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    require(inputs.size() == 2, "it takes x and its sums");
    const Signature::Tensor sums = Groups(inputs[0], attributes).sums_for(inputs[0]);
    require(inputs[1] == sums.shape, "the sums are not those of x");
    return {{by_position(inputs[0]), sums}, {by_position(inputs[0])}};
  }

  Inference infer(const Request& request) const override {
    Inference inference = Op::infer(request);
    if (request.direction != Direction::forward) return inference;
    const std::size_t last = request.inputs[0].shape.size() - 1;
    const Cuts& cuts = request.inputs[1].spec.dims[last];
    if (!cuts.empty() && serve(cuts, inference.inputs[0].spec.dims[last],
                               Groups(request.inputs[0].shape, request.attributes), request.mesh))
      inference.inputs[1].spec.dims[last] = cuts;
    return inference;
  }

  void compute(const Kernel& kernel) const override {
    const Array& x = kernel.inputs[0];
    const Array& sums = kernel.inputs[1];
    const Groups groups(x.global_shape, kernel.attributes);
    const double epsilon = kernel.attributes.real("epsilon", 1e-6);
    const std::int64_t pieces = groups.width / groups.piece;
    std::vector<Run> runs = runs_of(x.region.back(), groups.width);
    for (Run& run : runs) run.number = local_index(sums.region[x.shape.size() - 1], run.number * pieces);
    const std::int64_t row = sums.shape[x.shape.size() - 1] * groups.moments;
    const float* in = x.floats().data();
    const float* all = sums.floats().data();
    float* out = kernel.outputs[0].floats().data();
    for_rows(kernel, product(x.shape, 0, x.shape.size() - 1), x.shape.back(), [&](std::int64_t r) {
      for (const Run& run : runs) {
        std::array<double, 3> means{};
        for (std::int64_t i = 0; i < pieces * groups.moments; ++i)
          means.at(i % groups.moments) += all[r * row + run.number * groups.moments + i];
        for (double& mean : means) mean /= static_cast<double>(groups.width);
        const double centre = means[1] - means[2];
        const double variance = std::max(means[0] - centre * centre, 0.0);
        const std::int64_t start = r * x.shape.back() + run.local;
        standardise(in + start, out + start, run.size, static_cast<float>(centre),
                    static_cast<float>(1 / std::sqrt(variance + epsilon)));
      }
    });
  }

  Example example(const Pick& pick) const override {
    Example example = grouped_example(pick);
    example.inputs.push_back(Groups(example.inputs[0], example.attributes).sums_for(example.inputs[0]).shape);
    return example;
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("spanning_norm", registry) {
  registry.add<NormSums>("norm_sums");
  registry.add<NormBySums>("norm_by_sums");
}
