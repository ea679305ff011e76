#include "cost/runs/calibration.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/text.hpp>
#include <shardwright/work.hpp>

#include "cost/coverage.hpp"
#include "cost/runs/fit.hpp"

namespace shardwright::cost {
namespace {

using Evidence = Constant::Evidence;

/// More groups than this are left out several at a time.
constexpr std::size_t max_folds = 12;

double measured(const Csv& csv, const Csv::Row& row, const char* column) {
  const Data cell = csv.number(row, column);
  if (cell.is_null() || cell.as_real() > 0) return cell.is_null() ? 0 : cell.as_real();
  throw Error(fmt::format("{} cannot have been measured", cell.json()),
              {.where = cell.origin(), .works = "a positive number, or an empty cell"});
}

std::optional<bool> survived(const Data& status) {
  if (status.is_null()) return {};
  if (const std::string word = lower(status.as_text()); word == "ok" || word == "oom") return word == "ok";
  throw Error(fmt::format("unknown status `{}`", status.as_text()), {.where = status.origin(), .works = "ok or oom"});
}

std::vector<Observation> observations_in(const RunTable& table) {
  const Csv& csv = table.csv();
  std::map<std::pair<std::string, std::int64_t>, std::size_t> groups;
  std::vector<Observation> all;
  for (const Run& run : table.runs()) {
    const Csv::Row& row = *run.row;
    if (run.trainer->file() != table.runs().front().trainer->file()) {
      throw Error(fmt::format("the runs are of two stacks, {} and {}", table.runs().front().trainer->name(),
                              run.trainer->name()),
                  {.where = csv.place(row), .works = "a table for each, or --stack to take them as one"});
    }
    const std::vector<std::string> flags = table.flags(row);
    const auto unless = [&](std::initializer_list<const char*> doubts, double figure) {
      return std::ranges::any_of(doubts, [&](const char* flag) { return contains(flags, flag); }) ? 0 : figure;
    };
    const Data name = csv.text(row, "model");
    const std::string model =
        name.is_null() ? std::to_string(run.estimator->model().totals(run.training.seq).parameters) : name.as_text();
    Observation& one = all.emplace_back(
        Observation{.run = &run,
                    .step_s = unless({"pre_pp_fix", "low_mfu", "figure_unchecked"}, measured(csv, row, "step_s")),
                    .allocated_bytes = unless({"last_stage_memory"}, measured(csv, row, "peak_gib") * gib),
                    .reserved_bytes = unless({"last_stage_memory"}, measured(csv, row, "reserved_gib") * gib),
                    .survived = survived(csv.text(row, "status")),
                    .group = groups.try_emplace({model, run.placed.layout.gpus()}, groups.size()).first->second});
    if (one.survived == false) one.step_s = one.allocated_bytes = one.reserved_bytes = 0;
  }
  return all;
}

/// Runs that all survived, and whose memory nobody wrote down, say nothing about it.
std::vector<Observation> bearing_on(Evidence evidence, std::vector<Observation> all) {
  const bool any_failed = std::ranges::any_of(all, [](const Observation& one) { return one.survived == false; });
  std::erase_if(all, [&](const Observation& one) {
    return evidence == Evidence::time
               ? one.step_s == 0
               : one.allocated_bytes == 0 && one.reserved_bytes == 0 && !(any_failed && one.survived);
  });
  return all;
}

class Mean {
 public:
  void add(double value) {
    sum_ += value;
    ++count_;
  }
  void add_error(double estimated, double measured) {
    if (measured > 0) add(std::abs(estimated / measured - 1));
  }
  void put(Data& table, const char* key) const {
    if (count_ > 0) table.set(key, sum_ / count_);
  }

 private:
  double sum_ = 0;
  double count_ = 0;
};

class Validation {
 public:
  Validation(Evidence evidence, const std::vector<Observation>& all, Work& work)
      : evidence_(evidence), fit_(evidence, bearing_on(evidence, all)) {
    std::map<std::size_t, std::size_t> numbers;
    for (const Observation& one : fit_.observations())
      fold_of_.push_back(numbers.try_emplace(one.group, numbers.size()).first->second % max_folds);
    groups_ = numbers.size();
    if (groups_ == 0) return;
    // The last fit leaves nothing out. A single group is judged by that one.
    fits_.resize((groups_ > 1 ? std::min(groups_, max_folds) : 0) + 1);
    parallel_for(fits_.size(), work.threads(), [&](std::size_t fold, std::size_t /*thread*/) {
      std::vector<std::size_t> chosen;
      for (std::size_t number = 0; number < fold_of_.size(); ++number) {
        if (fold_of_[number] != fold || fold + 1 == fits_.size()) chosen.push_back(number);
      }
      fits_[fold] = fit_.solve(chosen, work);
    });
  }

  void add_to(Calibration& calibration, const Run* first_run) const {
    if (groups_ == 0) return;
    const Data fitted = fit_.keys(fits_.back());
    Data& keys = calibration.keys;
    for (const auto& [name, value] : fitted.as_table()) {
      if (name != "with") keys.set(name, value);
    }
    for (const auto& [variant, table] : fitted["with"].as_table()) {
      Data& variants = keys.set("with", keys["with"]);
      Data& own = variants.set(variant, variants[variant]);
      for (const auto& [name, value] : table.as_table()) own.set(name, value);
    }
    Data checked = errors(calibration.held_out, first_run);
    keys.set("checked", keys["checked"]).set(evidence_ == Evidence::time ? "time" : "memory", std::move(checked));
  }

 private:
  Data errors(Data::List& held_out, const Run* first_run) const {
    Mean error;
    Mean reserved_error;
    Mean right;
    Mean wrongly_fit;
    bool any_failed = false;
    Data span;
    for (std::size_t number = 0; number < fold_of_.size(); ++number) {
      const Observation& one = fit_.observations()[number];
      const Run& run = *one.run;
      Training training = run.training;
      fit_.apply(fits_[fold_of_[number]], number, training.profile);
      const Estimate estimate = run.estimator->estimate(run.placed, training);
      widen(span, traits_of(run.placed.layout, training, run.estimator->model()));
      Data& row = held_out[&run - first_run];
      if (evidence_ == Evidence::time) {
        error.add_error(estimate.time.total(), one.step_s);
        row.set("est_step_s", estimate.time.total());
        continue;
      }
      const bool fits = estimate.verdict != Verdict::overflows;
      row.set("fits", fits);
      row.set("est_peak_gib", estimate.allocated() / gib);
      error.add_error(estimate.allocated(), one.allocated_bytes);
      reserved_error.add_error(estimate.peak().needed() - training.profile.context_gib * gib, one.reserved_bytes);
      if (!one.survived) continue;
      any_failed |= !*one.survived;
      right.add(fits == *one.survived ? 1 : 0);
      wrongly_fit.add(fits && !*one.survived ? 1 : 0);
    }
    Data checked{{"runs", fold_of_.size()}, {"groups", groups_}};
    error.put(checked, "error");
    reserved_error.put(checked, "reserved_error");
    if (any_failed) {
      right.put(checked, "right");
      wrongly_fit.put(checked, "wrongly_fit");
    }
    checked.set("span", std::move(span));
    return checked;
  }

  Evidence evidence_;
  Fit fit_;
  std::vector<std::size_t> fold_of_;
  std::size_t groups_ = 0;
  std::vector<Fit::Offsets> fits_;
};

}  // namespace

Calibration calibrate(const RunTable& table, Work& work) {
  const std::vector<Observation> all = observations_in(table);
  Calibration calibration{{}, Data::List(all.size(), Data::Table{})};
  for (const Evidence evidence : {Evidence::memory, Evidence::time})
    Validation(evidence, all, work).add_to(calibration, table.runs().data());
  if (!calibration.keys.is_null()) return calibration;
  throw Error("the table has no measurement to fit",
              {.where = table.csv().place(table.csv().header()),
               .works = "values under step_s, peak_gib or reserved_gib, or runs with the status oom"});
}

}  // namespace shardwright::cost
