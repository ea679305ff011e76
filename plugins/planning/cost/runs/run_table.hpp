// A table of training runs, one a row, read into what an estimate needs.
#pragma once

#include <shardwright/work.hpp>

#include "cost/estimator.hpp"
#include "cost/runs/csv.hpp"
#include "cost/trainer.hpp"

namespace shardwright::cost {

/// How a run was set up. Nothing here depends on how it went.
struct Run {
  Estimator* estimator = nullptr;
  const Trainer* trainer = nullptr;
  std::vector<std::string> variants;
  Training training;
  Case placed;
  const Csv::Row* row = nullptr;
};

class RunTable {
 public:
  struct Defaults {
    /// It takes the place of the column.
    std::optional<Trainer> trainer;
    /// Whether a stack of an unknown name is taken for the default one, and not for a slip.
    bool accepts_new_trainers = false;
  };

  /// A choice of layout that a row leaves empty is made as `search` would make it.
  RunTable(const std::filesystem::path& file, const Registry& registry, Defaults defaults, Work& work);

  const Csv& csv() const { return csv_; }
  /// One for each row, but for those that give units, totals or remarks.
  const std::vector<Run>& runs() const { return runs_; }

  /// A row's words and `key=value` pairs.
  std::vector<std::string> flags(const Csv::Row& row) const;

 private:
  bool is_run(const Csv::Row& row) const;
  Run read(const Csv::Row& row);
  Data required(const Data& cell) const;
  const Trainer& trainer_of(const Csv::Row& row);
  const Gpu& gpu_of(const Csv::Row& row);
  Estimator& estimator_of(const Csv::Row& row);
  Constraints constraints_of(const Csv::Row& row) const;
  ParallelConfig layout_of(const Csv::Row& row, const Run& run);

  Csv csv_;
  std::filesystem::path folder_;
  const Registry& registry_;
  Defaults defaults_;
  Work& work_;
  /// How a row's shape becomes a config.json.
  Data models_;
  Schedules schedules_;
  std::map<std::string, Trainer> trainers_;
  std::map<std::string, Gpu> gpus_;
  std::map<std::string, Estimator> estimators_;
  std::vector<Run> runs_;
};

}  // namespace shardwright::cost
