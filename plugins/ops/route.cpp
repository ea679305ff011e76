// Sending tokens to experts and back. No shape depends on the data: a token that an expert does not get is an empty
// row, so moving the tokens to the experts' ranks is an ordinary all-to-all.
#include <cmath>

#include "partial.hpp"
#include "shapes.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::ops;

/// The places of the `wanted` largest merits. Among equals the earliest wins.
std::vector<std::size_t> best_of(const std::vector<float>& merits, std::size_t wanted) {
  std::vector<std::size_t> order(merits.size());
  std::iota(order.begin(), order.end(), 0);
  const auto merit = [&](std::size_t i) { return std::isnan(merits[i]) ? HUGE_VALF : merits[i]; };
  std::ranges::stable_sort(order, std::greater{}, merit);
  order.resize(wanted);
  return order;
}

/// Rules out all but the best groups. A group's merit is the sum of its `counted` best experts'.
void keep_groups(std::vector<float>& merits, std::size_t groups, std::size_t kept, std::size_t counted) {
  const std::size_t size = merits.size() / groups;
  const auto start = [&](std::size_t group) { return merits.begin() + static_cast<std::ptrdiff_t>(group * size); };
  std::vector<float> sums(groups);
  for (std::size_t group = 0; group < groups; ++group) {
    const std::vector<float> own(start(group), start(group + 1));
    for (const std::size_t best : best_of(own, std::min(counted, size))) sums[group] += own[best];
  }
  const std::vector<std::size_t> order = best_of(sums, groups);
  for (std::size_t place = kept; place < groups; ++place)
    std::fill(start(order[place]), start(order[place] + 1), -HUGE_VALF);
}

/// SparseMixer: each chosen expert in turn takes its share of a softmax over those that are left, and whose logits fall
/// short of its own by no more than the fraction `margin`.
void score_among_rivals(std::span<const float> logits, const std::vector<std::size_t>& chosen, double margin,
                        std::vector<float>& scores) {
  std::vector<bool> is_taken(logits.size());
  for (const std::size_t expert : chosen) {
    is_taken[expert] = true;
    float sum = 1;
    for (std::size_t rival = 0; rival < logits.size(); ++rival) {
      const float gap = logits[expert] - logits[rival];
      if (!is_taken[rival] && !(gap / std::max(std::abs(logits[rival]), logits[expert]) > margin))
        sum += std::exp(-gap);
    }
    scores[expert] = 1 / sum;
  }
}

/// From a router's logits, each expert's weight for each token: 0 but for the `top_k`. A second input is added to the
/// scores for choosing, and not for weighing. With `given` it holds instead the numbers of each token's experts.
class Route final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    Signature signature = factors(attributes.flag("given") ? "... _e, ... _k -> ... _e"
                                  : inputs.size() == 2     ? "... _e, _e -> ... _e"
                                                           : "... _e -> ... _e",
                                  inputs);
    require(!attributes.flag("given") || std::ranges::equal(std::span(inputs[0]).first(inputs[0].size() - 1),
                                                            std::span(inputs[1]).first(inputs[1].size() - 1)),
            "the experts must be given for each token");
    require(attributes.flag("given") || inputs.back().back() == inputs[0].back(), "each expert needs a correction");
    const std::string score = attributes.text("score", "softmax");
    if (score != "softmax" && score != "sigmoid" && score != "linear")
      throw Error("the routing score `" + score + "` is not implemented",
                  {.where = attributes["score"].origin(), .works = "softmax, sigmoid or linear"});
    const std::int64_t groups = attributes.integer("groups", 1);
    const std::int64_t kept = attributes.integer("top_groups", groups);
    require(kept > 0 && kept <= groups && inputs[0].back() % groups == 0 && attributes.integer("group_best", 2) > 0,
            "the experts do not form such groups");
    require(attributes.at("top_k").as_count() <= inputs[0].back() / groups * kept,
            "there are fewer experts to choose from than `top_k`");
    return signature;
  }

  void compute(const Kernel& kernel) const override {
    const Data& attributes = kernel.attributes;
    const auto experts = static_cast<std::size_t>(kernel.inputs[0].shape.back());
    const auto least_sum = static_cast<float>(attributes.real("least_sum", 0));
    const std::span<float> out = kernel.outputs[0].floats();
    std::ranges::fill(out, 0.0F);
    for (std::size_t at = 0; at < out.size(); at += experts) {
      const std::span<const float> logits = kernel.inputs[0].floats().subspan(at, experts);
      std::vector<float> scores = scores_of(logits, attributes);
      const std::vector<std::size_t> chosen =
          attributes.flag("given") ? listed(kernel, at / experts) : best(kernel, logits, scores);
      if (attributes.has("margin")) score_among_rivals(logits, chosen, attributes["margin"].as_real(), scores);
      float sum = 1e-20F;
      for (const std::size_t expert : chosen) sum += scores[expert];
      const float gain = static_cast<float>(attributes.real("scale", 1)) / (!attributes.flag("normalise") ? 1
                                                                            : least_sum > 0 ? std::max(sum, least_sum)
                                                                                            : sum);
      // An expert that is given twice counts twice.
      for (const std::size_t expert : chosen) out[at + expert] += scores[expert] * gain;
    }
  }

  /// The second input only chooses.
  Backward backward(std::size_t inputs) const override {
    return {.saved = Op::backward(inputs).saved, .produced = {0}};
  }

  Example example(const Pick& pick) const override {
    Shape shape = random_shape(pick, 1, 2);
    Shape given = shape;
    given.push_back(2);
    shape.push_back(2 * pick(2, 3));
    if (pick(0, 3) == 0) return {{shape, given}, {{"top_k", 2}, {"given", true}}, {{1, shape.back()}}};
    return {{shape, {shape.back()}},
            {{"top_k", pick(1, 2)},
             {"groups", 2},
             {"top_groups", pick(1, 2)},
             {"group_best", pick(1, 2)},
             {"normalise", pick(0, 1) == 1}}};
  }

 private:
  static std::vector<std::size_t> best(const Kernel& kernel, std::span<const float> logits, std::vector<float> merits) {
    const Data& attributes = kernel.attributes;
    const std::int64_t groups = attributes.integer("groups", 1);
    const bool is_corrected = kernel.inputs.size() == 2;
    // Where only the order counts, logits still tell apart scores that have saturated.
    if (attributes.flag("by_logits") || (!is_corrected && groups == 1)) merits.assign(logits.begin(), logits.end());
    if (is_corrected) std::ranges::transform(merits, kernel.inputs[1].floats(), merits.begin(), std::plus{});
    keep_groups(merits, groups, attributes.integer("top_groups", groups), attributes.integer("group_best", 2));
    return best_of(merits, attributes["top_k"].as_int());
  }

  /// A row of a table arrives as floats.
  static std::vector<std::size_t> listed(const Kernel& kernel, std::size_t token) {
    const Array& given = kernel.inputs[1];
    const auto each = static_cast<std::size_t>(given.shape.back());
    std::vector<std::size_t> chosen;
    for (std::size_t i = token * each; i < (token + 1) * each; ++i) {
      const double expert = given.dtype == DType::i64 ? static_cast<double>(given.integers()[i]) : given.floats()[i];
      require(expert >= 0 && expert < static_cast<double>(kernel.inputs[0].shape.back()),
              "a token is given an expert that does not exist");
      chosen.push_back(static_cast<std::size_t>(expert));
    }
    return chosen;
  }

  static std::vector<float> scores_of(std::span<const float> logits, const Data& attributes) {
    std::vector<float> scores(logits.begin(), logits.end());
    const std::string score = attributes.text("score");
    if (score == "linear") return scores;
    if (score == "sigmoid") {
      std::ranges::transform(logits, scores.begin(), [](float x) { return 1 / (1 + std::exp(-x)); });
      return scores;
    }
    std::ranges::transform(logits, scores.begin(),
                           [most = std::ranges::max(logits)](float x) { return std::exp(x - most); });
    const float sum = std::reduce(scores.begin(), scores.end());
    for (float& one : scores) one /= sum;
    return scores;
  }
};

/// Calls `use` with the token, the row of [experts, tokens] and the weight of each routed pair.
template <class Use>
void for_each_routed(const Array& weights, Use use) {
  const std::int64_t tokens = weights.shape[0] * weights.shape[1];
  const std::span<float> all = weights.floats();
  for (std::int64_t token = 0; token < tokens; ++token) {
    for (std::int64_t expert = 0; expert < weights.shape[2]; ++expert) {
      if (const float weight = all[token * weights.shape[2] + expert]; weight != 0)
        use(token, expert * tokens + token, weight);
    }
  }
}

/// `top_k` changes no value: it says what share of the rows is filled. With `weighted`, each row is multiplied by its
/// weight here, and `combine` is told not to.
class Dispatch final : public Op {
 public:
  Dispatch() : Op("bse,bsh->ebsh") {}

  bool reaches(std::size_t input, const Data& attributes) const override {
    return input == 1 || attributes.flag("weighted");
  }

  void compute(const Kernel& kernel) const override {
    const std::int64_t width = kernel.inputs[1].shape[2];
    const float* x = kernel.inputs[1].floats().data();
    const std::span<float> out = kernel.outputs[0].floats();
    std::ranges::fill(out, 0.0F);
    const bool is_weighted = kernel.attributes.flag("weighted");
    for_each_routed(kernel.inputs[0], [&](std::int64_t token, std::int64_t row, float weight) {
      const float gain = is_weighted ? weight : 1;
      for (std::int64_t i = 0; i < width; ++i) out[row * width + i] = gain * x[token * width + i];
    });
  }

  Cost cost(const Kernel& kernel) const override {
    const auto experts = static_cast<double>(kernel.inputs[0].global_shape[2]);
    return {.elements = 2 * static_cast<double>(count(kernel.outputs[0].shape)),
            .fill = kernel.attributes.real("top_k", experts) / experts};
  }
};

/// The weights come first, so that the tokens return to the ranks that they came from.
class Combine final : public Op {
 public:
  Combine() : Op("bse,ebsh->bsh") {}

  bool reaches(std::size_t input, const Data& attributes) const override {
    return input == 1 || attributes.flag("weighted", true);
  }

  /// It is linear in the experts' results, so their sum over ranks can wait until the tensor is small.
  Inference infer(const Request& request) const override { return keeping_partial(Op::infer(request), request, 1); }

  void compute(const Kernel& kernel) const override {
    const std::int64_t width = kernel.inputs[1].shape[3];
    const float* results = kernel.inputs[1].floats().data();
    const std::span<float> out = kernel.outputs[0].floats();
    std::ranges::fill(out, 0.0F);
    const bool is_weighted = kernel.attributes.flag("weighted", true);
    for_each_routed(kernel.inputs[0], [&](std::int64_t token, std::int64_t row, float weight) {
      const float gain = is_weighted ? weight : 1;
      for (std::int64_t i = 0; i < width; ++i) out[token * width + i] += gain * results[row * width + i];
    });
  }

  Cost cost(const Kernel& kernel) const override {
    return {.elements = 2 * static_cast<double>(count(kernel.inputs[1].shape)), .kept = {0, 1}, .fill = 1};
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("route", registry) {
  registry.add<Route>("route");
  registry.add<Dispatch>("dispatch");
  registry.add<Combine>("combine");
}
