// Describing a searched layout to an exporter.
#pragma once

#include "estimate/parts.hpp"

namespace shardwright {

cost::ConfigFilter runnable_by(const Exporter& exporter);

Launch launch_of(const Session& session, const TrainingJob& job, const cost::Candidate& candidate);

}  // namespace shardwright
