// Schedules that put off weight gradients to fill idle time: ZB-H1 and ZB-V (Qi et al., 2024), and DualPipeV.
#include <algorithm>
#include <array>
#include <deque>
#include <shardwright/plugin.hpp>
#include <shardwright/schedule.hpp>

namespace {
using namespace shardwright;

/// A stage's two cells in a V: the model runs down the stages and back up.
enum Leg : std::uint8_t { down, up };

/// Writes a stage's order, numbering the micro-batches. Tasks past the last micro-batch are left out.
class Writer {
 public:
  Writer(const PipelineShape& shape, std::int64_t stage)
      : cells_{stage, 2 * shape.stages - 1 - stage}, batches_(shape.micro_batches) {}

  void forward(Leg leg) { add({Pass::forward, cells_[leg], forwards_[leg]++}); }
  void backward(Leg leg) { add({Pass::backward, cells_[leg], backwards_[leg]++}); }

  void paired(Leg forward_leg, Leg backward_leg) {
    add({Pass::forward, cells_[forward_leg], forwards_[forward_leg]++, true});
    backward(backward_leg);
  }

  void input_gradient(Leg leg) {
    put_off_.push_back({Pass::weight_gradient, cells_[leg], backwards_[leg]});
    add({Pass::input_gradient, cells_[leg], backwards_[leg]++});
  }

  /// The one that has waited longest.
  void weight_gradient() {
    add(put_off_.front());
    put_off_.pop_front();
  }

  void split_backward(Leg leg) {
    input_gradient(leg);
    weight_gradient();
  }

  std::vector<Task> finish() {
    while (!put_off_.empty()) weight_gradient();
    return std::move(tasks_);
  }

 private:
  void add(const Task& task) {
    if (task.micro_batch < batches_) tasks_.push_back(task);
  }

  std::array<std::int64_t, 2> cells_;
  std::int64_t batches_;
  std::array<std::int64_t, 2> forwards_{};
  std::array<std::int64_t, 2> backwards_{};
  std::deque<Task> put_off_;
  std::vector<Task> tasks_;
};

/// 1F1B in which stage s runs s weight gradients behind, so that no stage holds more than the first does.
class ZbH1 final : public Schedule {
 public:
  std::int64_t fixed_chunks() const override { return 1; }

  std::vector<Task> order(const PipelineShape& shape, std::int64_t stage) const override {
    Writer writer(shape, stage);
    for (std::int64_t i = stage + 1; i < shape.stages; ++i) writer.forward(down);
    for (std::int64_t batch = 0; batch < shape.micro_batches; ++batch) {
      writer.forward(down);
      writer.input_gradient(down);
      if (batch >= stage) writer.weight_gradient();
    }
    return writer.finish();
  }
};

class ZbV final : public Schedule {
 public:
  std::int64_t fixed_chunks() const override { return 2; }

  std::vector<Task> order(const PipelineShape& shape, std::int64_t stage) const override {
    const std::int64_t from_here = shape.stages - stage;
    // The pattern needs this many to fill. With fewer, the missing ones leave gaps.
    const std::int64_t batches = std::max(shape.micro_batches, 2 * shape.stages - 1);
    Writer writer(shape, stage);
    for (std::int64_t i = 1; i < 2 * from_here; ++i) writer.forward(down);
    for (std::int64_t i = 0; i < stage; ++i) {
      writer.forward(up);
      writer.forward(down);
    }
    for (std::int64_t i = 0; i < from_here; ++i) {
      writer.forward(up);
      writer.split_backward(up);
    }
    for (std::int64_t i = shape.stages; i < batches; ++i) {
      writer.forward(down);
      writer.split_backward(down);
      writer.forward(up);
      writer.split_backward(up);
    }
    for (std::int64_t i = 0; i < stage; ++i) {
      writer.input_gradient(down);
      writer.input_gradient(up);
    }
    for (std::int64_t i = 0; i < from_here; ++i) writer.split_backward(down);
    return writer.finish();
  }
};

class DualPipeV final : public Schedule {
 public:
  std::int64_t fixed_chunks() const override { return 2; }

  std::vector<Task> order(const PipelineShape& shape, std::int64_t stage) const override {
    if (shape.micro_batches < 2 * shape.stages) {
      throw Error("DualPipeV needs two micro-batches for each stage",
                  {.works = "--micro-batches " + std::to_string(2 * shape.stages) + " or more"});
    }
    const std::int64_t later = shape.stages - stage - 1;
    Writer writer(shape, stage);
    for (std::int64_t i = 0; i < 2 * later; ++i) writer.forward(down);
    for (std::int64_t i = 0; i <= stage; ++i) {
      writer.forward(down);
      writer.forward(up);
    }
    for (std::int64_t i = 0; i < later; ++i) {
      writer.split_backward(up);
      writer.forward(up);
    }
    for (std::int64_t i = 0; i <= shape.micro_batches - 2 * shape.stages + stage; ++i) {
      writer.paired(down, up);
      writer.paired(up, down);
    }
    for (std::int64_t i = 0; i < later; ++i) {
      writer.backward(up);
      writer.paired(up, down);
    }
    for (std::int64_t i = 0; i < 2 * (stage + 1); ++i) {
      const Leg leg = i % 2 == 0 ? up : down;
      i <= stage ? writer.backward(leg) : writer.input_gradient(leg);
    }
    for (std::int64_t i = 0; i < later; ++i) {
      writer.weight_gradient();
      writer.input_gradient(down);
    }
    return writer.finish();
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("zero_bubble", registry) {
  registry.add<ZbH1>("zb_h1");
  registry.add<ZbV>("zb_v");
  registry.add<DualPipeV>("dualpipe_v");
}
