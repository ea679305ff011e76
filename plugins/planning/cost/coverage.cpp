#include "cost/coverage.hpp"

#include <fmt/format.h>

#include <cmath>
#include <shardwright/text.hpp>

namespace shardwright::cost {
namespace {

/// With fewer groups than this, leaving one out says little.
constexpr std::int64_t enough_groups = 5;

std::vector<std::string> outside(const Data& span, const Data& traits) {
  std::vector<std::string> beyond;
  for (const auto& [name, value] : traits.as_table()) {
    const Data::List& seen = span[name].as_list();
    if (seen.empty()) continue;
    if (value.is_text()) {
      if (!contains(seen, value)) beyond.push_back(fmt::format("{} {}", name, value.as_text()));
    } else if (value.as_int() < seen.front().as_int() || value.as_int() > seen.back().as_int()) {
      const bool is_below = value.as_int() < seen.front().as_int();
      beyond.push_back(fmt::format("{} {} {}", name, is_below ? "below" : "above",
                                   with_commas((is_below ? seen.front() : seen.back()).as_int())));
    }
  }
  return beyond;
}

std::string errors_text(const Data& checked) {
  if (checked.is_null()) return "never checked against a measured run of this stack";
  std::vector<std::string> figures;
  const auto add = [&](const char* key, const char* meaning) {
    if (checked.has(key)) figures.push_back(fmt::format("{:.1f}% {}", 100 * checked[key].as_real(), meaning));
  };
  add("error", "mean error");
  if (!checked.has("error")) add("reserved_error", "mean error in reserved memory");
  add("right", "right about fitting");
  add("wrongly_fit", "wrongly said to fit");
  const std::int64_t groups = checked.integer("groups", 0);
  std::string text = fmt::format("{} on {} ", join(figures), plural(checked.integer("runs", 0), "run"));
  text += groups < 2 ? "that it was fitted to, as one model on one count of GPUs leaves none to hold out"
                     : "held out of the fit";
  if (groups >= 2 && groups < enough_groups) text += fmt::format(", but in only {} groups", groups);
  if (const auto beyond = checked["outside"].as_texts(); !beyond.empty())
    text += "; outside what was checked: " + join(beyond);
  return text;
}

}  // namespace

Data traits_of(const ParallelConfig& layout, const Training& training, TracedModel& model) {
  const TracedModel::Totals totals = model.totals(training.seq);
  Data traits{
      {"gpu", training.gpu.name},
      {"gpus", layout.gpus()},
      {"parameters", std::llround(totals.parameters)},
      {"model", fmt::format("{} in {}", totals.has_experts ? "with experts" : "dense", training.fp8 ? "fp8" : "bf16")},
      {"seq", training.seq},
      {"attention", training.plain_attention ? "plain" : "fused"}};
  const Data choices = to_data(layout);
  for (const char* key : {"tp", "pp", "vpp", "cp", "ep", "micro_batch", "recompute"}) traits.set(key, choices[key]);
  traits.set("zero", std::to_string(layout.zero));
  return traits;
}

void widen(Data& span, const Data& traits) {
  for (const auto& [name, value] : traits.as_table()) {
    Data::List seen = span[name].as_list();
    if (value.is_text()) {
      if (!contains(seen, value)) seen.push_back(value);
    } else {
      seen.resize(2, value);
      seen = {Data(std::min(seen[0].as_int(), value.as_int())), Data(std::max(seen[1].as_int(), value.as_int()))};
    }
    span.set(name, std::move(seen));
  }
}

Data accuracy_of(const Trainer& trainer, const Data& traits) {
  Data accuracy;
  for (const char* kind : {"time", "memory"}) {
    const Data& checked = trainer.checked()[kind];
    Data own;
    for (const auto& [key, value] : checked.as_table()) {
      own.set(key == "span" ? "outside" : key, key == "span" ? Data(outside(value, traits)) : value);
    }
    accuracy.set(kind, std::move(own));
  }
  return accuracy;
}

std::string accuracy_text(const Data& accuracy) {
  return aligned({{"time:", errors_text(accuracy["time"])}, {"memory:", errors_text(accuracy["memory"])}});
}

}  // namespace shardwright::cost
