#include "pipeline/exporting.hpp"

#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

namespace shardwright::pipeline {

std::string exporter_name(const Registry& registry, const Data& name) {
  const std::vector<std::string> names = registry.names<Exporter>();
  if (contains(names, name.as_text())) return name.as_text();
  if (const auto found = std::ranges::find(names, lower(name.as_text()), lower); found != names.end()) return *found;
  throw Error("cannot export to `" + name.as_text() + "`",
              {.where = name.origin(), .works = suggest(name.as_text(), names)});
}

Pipeline pipeline_of(const TaskGraph& graph, std::int64_t layers) {
  Pipeline pipeline{graph.name(), graph.shape(), layers};
  for (std::size_t k = 0; k < graph.cells(); ++k) pipeline.loops &= graph.stage_of(k) == k % graph.stages().size();
  return pipeline;
}

std::vector<RecomputeRule> rules_of(const Exporter& exporter, const Problem& problem, const TaskGraph& graph) {
  std::vector<RecomputeRule> rules = exporter.recompute_rules(pipeline_of(graph, problem.layers()));
  if (rules.empty()) throw Error("the exporter allows no way to recompute, not even `none`");
  return rules;
}

}  // namespace shardwright::pipeline
