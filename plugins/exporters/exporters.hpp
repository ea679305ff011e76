// The shipped exporters, and what they share.
#pragma once

#include <shardwright/exporter.hpp>
#include <shardwright/registry.hpp>

namespace shardwright::exporters {

/// What all three trainers insist on.
bool is_regular(const TrainingRun& run);
/// Throws unless the pipeline's schedule is one of those that the trainer `runs`.
void require_schedule(std::string_view trainer, const Pipeline& pipeline, const std::vector<std::string>& runs);

void add_job_file(Registry& registry);
void add_megatron(Registry& registry);
void add_mindformers(Registry& registry);
void add_torchtitan(Registry& registry);

}  // namespace shardwright::exporters
