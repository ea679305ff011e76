// A job file of Shardwright's own, for `split`.
#include <shardwright/error.hpp>
#include <shardwright/toml.hpp>

#include "exporters.hpp"

namespace shardwright::exporters {
namespace {

class JobFile final : public Exporter {
 public:
  std::vector<RecomputeRule> recompute_rules(const Pipeline& pipeline) const override {
    if (pipeline.loops) return {RecomputeRule()};
    throw Error("a job file cannot place cells as `" + pipeline.schedule + "` does",
                {.works = "leave out --export: `split` reads the result itself as its stage plan"});
  }

  Export write(const Launch& launch) const override {
    return {toml_text(launch.job, TableStyle::headings), launch.job};
  }
};

}  // namespace

void add_job_file(Registry& registry) { registry.add<JobFile>("toml"); }

}  // namespace shardwright::exporters
