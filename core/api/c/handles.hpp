// The handles that several files of the C API take.
#pragma once

#include <memory>
#include <shardwright/job.hpp>
#include <shardwright/merged.hpp>

#include "api/cpp/live_model.hpp"

struct sw_job {
  shardwright::Job job;
};

struct sw_host {
  std::shared_ptr<shardwright::Host> host;
};

struct sw_merged {
  std::shared_ptr<const shardwright::Host> host;
  shardwright::Merged merged;
};

struct sw_live {
  std::shared_ptr<const shardwright::Host> host;
  shardwright::LiveModel model;
};

namespace shardwright::capi {

/// JSON, for sw_text_destroy.
char* text_of(const Data& data);

}  // namespace shardwright::capi
