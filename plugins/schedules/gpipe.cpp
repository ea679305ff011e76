// GPipe (Huang et al., 2019): every forward, then every backward.
#include <shardwright/plugin.hpp>
#include <shardwright/schedule.hpp>

namespace {
using namespace shardwright;

class GPipe final : public Schedule {
 public:
  std::int64_t fixed_chunks() const override { return 1; }

  std::vector<Task> order(const PipelineShape& shape, std::int64_t stage) const override {
    std::vector<Task> tasks;
    for (const Pass pass : {Pass::forward, Pass::backward}) {
      for (std::int64_t batch = 0; batch < shape.micro_batches; ++batch) tasks.push_back({pass, stage, batch});
    }
    return tasks;
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("gpipe", registry) { registry.add<GPipe>("gpipe"); }
