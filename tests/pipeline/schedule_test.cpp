// The shipped schedules against their papers' formulas, and what becomes of a faulty one.
#include "../core/support.hpp"
#include "pipeline/simulator.hpp"

namespace shardwright::pipeline {
namespace {

/// Every cell alike, with one MB of activations: a stage's peak is then its micro-batches in flight.
Score uniform(const std::string& name, const PipelineShape& shape, double forward, double backward) {
  static const Host host(testing::shipped_plugins());
  const TaskGraph graph(host.registry().get<Schedule>(name), name, shape);
  return simulate(graph, {graph.cells(), CellCost{forward, backward, 1, 0}}, 0, 0);
}

double idle(const Score& score) { return score.step_time - score.stages.front().busy_time; }

template <class Check>
void for_many_shapes(Check check) {
  for (const std::int64_t p : {1, 2, 3, 4, 5, 8}) {
    for (const std::int64_t m : {2 * p, 2 * p + 1, 5 * p}) {
      CAPTURE(p);
      CAPTURE(m);
      check(p, m, static_cast<double>(p));
    }
  }
}

TEST_CASE("GPipe and 1F1B idle for (P - 1)(F + B), however many chunks") {
  for_many_shapes([](std::int64_t p, std::int64_t m, double stages) {
    CHECK(idle(uniform("gpipe", {p, 1, m}, 3, 7)) == (stages - 1) * 10);
    CHECK(uniform("gpipe", {p, 1, m}, 3, 7).peak_mb() == static_cast<double>(m));
    CHECK(idle(uniform("1f1b", {p, 1, m}, 3, 7)) == (stages - 1) * 10);
    CHECK(uniform("1f1b", {p, 1, m}, 3, 7).peak_mb() == stages);
    CHECK(idle(uniform("interleaved", {p, 3, m}, 3, 7)) == (stages - 1) * 10);
  });
}

TEST_CASE("ZB-H1 idles for (P - 1)(F + B - 2W) at the memory of 1F1B") {
  for_many_shapes([](std::int64_t p, std::int64_t m, double stages) {
    for (const double backward : {6, 7, 9}) {
      const Score score = uniform("zb_h1", {p, 1, m}, 3, backward);
      CHECK(idle(score) == (stages - 1) * (3 + backward - 2 * 3));
      CHECK(score.peak_mb() == stages);
    }
  });
}

TEST_CASE("ZB-V never idles once started if F = I = W, at the memory of 1F1B") {
  for_many_shapes([](std::int64_t p, std::int64_t m, double stages) {
    const Score score = uniform("zb_v", {p, 2, m}, 1, 2);
    // The last stage starts P - 1 forwards late. The paper hides that under the next step.
    CHECK(idle(score) == stages - 1);
    CHECK(score.peak_mb() == 2 * stages);
  });
  // A lone micro-batch: 8 forwards, 8 input gradients, and the weight gradients at the turn and at the end.
  CHECK(uniform("zb_v", {4, 2, 1}, 1, 2).step_time == 8 + 8 + 2);
}

TEST_CASE("DualPipeV idles for (P - 1)(F&B + B - 3W) with 2P + 1 activations") {
  for_many_shapes([](std::int64_t p, std::int64_t m, double stages) {
    for (const double backward : {6, 7, 9}) {
      const Score score = uniform("dualpipe_v", {p, 2, m}, 3, backward);
      CHECK(idle(score) == (stages - 1) * ((3 + backward) + backward - 3 * 3));
      CHECK(score.peak_mb() == 2 * stages + 1);
    }
  });
}

class Listed final : public Schedule {
 public:
  explicit Listed(std::vector<std::vector<Task>> orders) : orders_(std::move(orders)) {}
  std::int64_t fixed_chunks() const override { return 1; }
  std::vector<Task> order(const PipelineShape& /*shape*/, std::int64_t stage) const override { return orders_[stage]; }

 private:
  std::vector<std::vector<Task>> orders_;
};

TEST_CASE("a faulty order is refused with its cause") {
  using enum Pass;
  const auto with_second = [](std::vector<Task> second) {
    return TaskGraph(Listed({{{forward, 0, 0}, {backward, 0, 0}}, std::move(second)}), "mine", {2, 1, 1});
  };
  CHECK(with_second({{forward, 1, 0}, {backward, 1, 0}}).cells() == 2);
  CHECK_REFUSED(with_second({{backward, 1, 0}, {forward, 1, 0}}), "stage 1 cannot start the backward of micro-batch 0");
  CHECK_REFUSED(with_second({{forward, 1, 0}, {weight_gradient, 1, 0}, {input_gradient, 1, 0}}), "deadlocks");
  CHECK_REFUSED(with_second({{forward, 1, 0}, {input_gradient, 1, 0}}), "micro-batch 0 in cell 1 is missing");
  CHECK_REFUSED(with_second({{forward, 1, 0}, {backward, 1, 0}, {weight_gradient, 1, 0}}), "listed twice");
  CHECK_REFUSED(with_second({{forward, 1, 0}, {backward, 1, 0, true}}), "to pair with");
  CHECK_REFUSED(with_second({{forward, 1, 1}}), "out of range");
  CHECK_REFUSED(with_second({{forward, 0, 0}}), "cell 0 is on stages 0 and 1");
  CHECK_REFUSED(with_second({}), "no stage runs cell 1");
}

}  // namespace
}  // namespace shardwright::pipeline
