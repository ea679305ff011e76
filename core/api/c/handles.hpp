// The handles that several files of the C API take.
#pragma once

#include <memory>
#include <shardwright/job.hpp>

struct sw_job {
  shardwright::Job job;
};

struct sw_host {
  std::shared_ptr<shardwright::Host> host;
};

namespace shardwright::capi {

/// JSON, for sw_text_destroy.
char* text_of(const Data& data);

}  // namespace shardwright::capi
