// estimate --serve: weights and KV cache on each rank, and the tokens of context that fit.
#include <fmt/format.h>

#include <cmath>
#include <shardwright/text.hpp>

#include "cost/serving.hpp"
#include "estimate/parts.hpp"
#include "pipeline/files/plan_file.hpp"
#include "report/charts.hpp"
#include "report/sections.hpp"

namespace shardwright {
namespace {
using namespace cost;

struct Neighbours {
  std::string numbers;
  ServingRank each;
};

std::vector<Neighbours> alike_neighbours(const std::vector<ServingRank>& ranks) {
  std::vector<Neighbours> groups;
  for (std::size_t first = 0, end = 1; first < ranks.size(); first = end++) {
    while (end < ranks.size() && ranks[end] == ranks[first]) ++end;
    groups.push_back({end - first == 1 ? std::to_string(first) : fmt::format("{}-{}", first, end - 1), ranks[first]});
  }
  return groups;
}

std::string answer_text(const Data& data, const ServingRank& fullest, double usable_bytes) {
  const std::string start = fmt::format("{}: rank {}", data.text("verdict"), data["fullest_rank"].as_int());
  if (fullest.weight_bytes > usable_bytes)
    return fmt::format("{} needs {:.1f} GiB for its weights, and has {:.1f}", start, fullest.weight_bytes / gib,
                       usable_bytes / gib);
  if (!data.has("tokens"))
    return fmt::format("{} holds {:.1f} GiB of weights, and nothing is cached", start, fullest.weight_bytes / gib);
  return fmt::format("{} has {:.1f} GiB left for {} tokens of context, or {} of {} tokens", start,
                     (usable_bytes - fullest.weight_bytes) / gib, with_commas(data["tokens"].as_int()),
                     plural(data["sequences"].as_int(), "sequence"), with_commas(data["seq"].as_int()));
}

}  // namespace

Result estimate_serving(const Session& session) {
  session.refuse_settings({"training.global_batch", "training.micro_batch", "training.zero", "training.recompute",
                           "training.stack", "training.attention", "mesh.fsdp", "mesh.cp"},
                          "--serve");
  const Data staged = pipeline::with_stage_plan(session.settings(), session.registry());
  const Gpu gpu = gpu_of(staged);
  const ParallelConfig layout = layout_from(constraints_of(staged));
  const std::int64_t seq = seq_from(staged.has("seq") ? staged["seq"] : Data(default_seq));
  const bool fp8 = is_fp8(staged["training"]["precision"]);
  const Data settings = settings_for(session, layout);
  const auto input = session.with(settings).open_model();
  require_estimable(*input);
  const Model model = input->model();
  const Serving serving = estimate_serving(session.registry(), model, input->plan_of(model), gpu, seq, fp8 ? 1 : 2);

  const ServingRank& fullest = serving.ranks[serving.fullest];
  const double usable_bytes = (1 - serving_reserve) * gpu.memory_bytes;
  const Verdict verdict = verdict_on((fullest.weight_bytes + fullest.sequence_bytes()) / (1 - serving_reserve), gpu);
  const auto whole = [&](double count) {
    return std::isinf(count) ? Data() : Data(static_cast<std::int64_t>(std::clamp(count, 0.0, 1e18)));
  };
  Data ranks;
  for (const ServingRank& rank : serving.ranks) {
    Data own{{"stage", rank.stage},
             {"weight_bytes", whole(rank.weight_bytes)},
             {"cache_bytes_per_token", rank.cache_bytes / static_cast<double>(seq)}};
    if (rank.state_bytes > 0) own.set("state_bytes_per_sequence", whole(rank.state_bytes));
    ranks.push(std::move(own));
  }
  Result result{.ok = verdict != Verdict::overflows,
                .data = {{"verdict", name_of(verdict)},
                         {"tokens", whole(serving.sequences * static_cast<double>(seq))},
                         {"sequences", whole(serving.sequences)},
                         {"seq", seq},
                         {"fullest_rank", serving.fullest},
                         {"by_rank", std::move(ranks)}}};

  std::vector<std::vector<std::string>> rows{{"ranks", "stage", "weights", "cache for a token", "for a sequence"}};
  std::vector<report::Bar> bars;
  for (const auto& [numbers, each] : alike_neighbours(serving.ranks)) {
    rows.push_back({numbers, std::to_string(each.stage), fmt::format("{:.2f} GiB", each.weight_bytes / gib),
                    fmt::format("{:.2f} KiB", each.cache_bytes / static_cast<double>(seq) / 1024),
                    fmt::format("{:.3f} GiB", each.sequence_bytes() / gib)});
    const double cached =
        each.sequence_bytes() > 0 ? each.sequence_bytes() * std::max(1.0, std::floor(serving.sequences)) : 0;
    bars.push_back(
        {"rank " + numbers, {each.weight_bytes / gib, cached / gib, serving_reserve * gpu.memory_bytes / gib}});
  }
  const std::string title = fmt::format("{} served on {} × {}, with a cache in {}", input->label(),
                                        serving.ranks.size(), gpu.name, fp8 ? "fp8" : "16 bits");
  const std::string answer = fmt::format(
      "{}\nthe sizes are exact; the {:.0f}% kept back for activations and overhead was never checked against a "
      "measured run\n",
      answer_text(result.data, fullest, usable_bytes), 100 * serving_reserve);
  result.text = fmt::format("{}\n\n{}\n{}", title, aligned(rows), answer);
  if (!settings.has("report")) return result;
  report::Page page(title);
  page.listing(answer);
  page.heading("Memory by rank");
  page.figure(report::stacked_bars({"weights", "KV cache", "kept back"}, bars, "GiB", gpu.memory_bytes / gib));
  report::add_tensor_cuts(page, plan_of(session, settings));
  session.write_file(settings["report"], page.html());
  return result;
}

}  // namespace shardwright
