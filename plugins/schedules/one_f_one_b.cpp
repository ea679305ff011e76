// One forward, one backward, after a warm-up of forwards: plain, and interleaved over several chunks.
#include <algorithm>
#include <shardwright/plugin.hpp>
#include <shardwright/schedule.hpp>

namespace {
using namespace shardwright;

/// Micro-batches go through the chunks in groups of one for each stage. The first group takes the remainder.
std::vector<Task> in_groups(const PipelineShape& shape, std::int64_t stage, Pass pass) {
  std::vector<Task> tasks;
  const auto [stages, chunks, batches] = shape;
  for (std::int64_t begin = 0, end = stages + batches % stages; end <= batches; begin = end, end += stages) {
    for (std::int64_t visit = 0; visit < chunks; ++visit) {
      const std::int64_t chunk = pass == Pass::forward ? visit : chunks - 1 - visit;
      for (std::int64_t batch = begin; batch < end; ++batch) tasks.push_back({pass, chunk * stages + stage, batch});
    }
  }
  return tasks;
}

std::vector<Task> alternate(const PipelineShape& shape, std::int64_t stage, std::int64_t warm_up) {
  if (shape.micro_batches < shape.stages) {
    throw Error(
        "there are fewer micro-batches than stages",
        {.cause = std::to_string(shape.micro_batches) + " cannot fill a pipeline of " + std::to_string(shape.stages),
         .works = "--micro-batches " + std::to_string(shape.stages) + " or more"});
  }
  const std::vector<Task> forwards = in_groups(shape, stage, Pass::forward);
  const std::vector<Task> backwards = in_groups(shape, stage, Pass::backward);
  const std::size_t lead = std::min(static_cast<std::size_t>(warm_up), forwards.size());
  std::vector<Task> tasks;
  for (std::size_t i = 0; i < forwards.size() + lead; ++i) {
    if (i < forwards.size()) tasks.push_back(forwards[i]);
    if (i >= lead) tasks.push_back(backwards[i - lead]);
  }
  return tasks;
}

class OneFOneB final : public Schedule {
 public:
  std::int64_t fixed_chunks() const override { return 1; }
  std::vector<Task> order(const PipelineShape& shape, std::int64_t stage) const override {
    return alternate(shape, stage, shape.stages - stage - 1);
  }
};

class Interleaved final : public Schedule {
 public:
  explicit Interleaved(bool less_memory) : less_memory_(less_memory) {}

  std::int64_t fixed_chunks() const override { return 0; }

  std::vector<Task> order(const PipelineShape& shape, std::int64_t stage) const override {
    const auto [stages, chunks, batches] = shape;
    if (chunks == 1) throw Error("one chunk cannot be interleaved", {.works = "--vpp 2 or more, or --schedule 1f1b"});
    const std::int64_t later_stages = stages - stage - 1;
    return alternate(shape, stage,
                     less_memory_ ? (chunks - 1) * stages + later_stages
                                  : (chunks - 1) * (stages + batches % stages) + 2 * later_stages);
  }

 private:
  bool less_memory_;
};

}  // namespace

SHARDWRIGHT_PLUGIN("one_f_one_b", registry) {
  registry.add<OneFOneB>("1f1b");
  registry.add<Interleaved>("interleaved", false);
  registry.add<Interleaved>("interleaved_less_memory", true);
}
