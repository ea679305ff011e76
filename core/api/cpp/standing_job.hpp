// What a job needs while an object of the API outlives the call that made it.
#pragma once

#include "api/cpp/hearing.hpp"
#include "checkpoint/context.hpp"
#include "settings/settings.hpp"

namespace shardwright {

struct StandingJob {
  StandingJob(const Host& host, Data checked)
      : settings(std::move(checked)),
        work(thread_count(settings, 1), hearing.callbacks()),
        context{host.registry(), settings, work, alone, originals, account} {}

  Data settings;
  Hearing hearing{Callbacks()};
  Work work;
  ProcessGroup alone;
  Originals originals;
  Account account;
  Context context;
};

}  // namespace shardwright
