#include "cost/parallel_config.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

namespace shardwright::cost {
namespace {

std::int64_t count_up_to(const Data& value, std::int64_t most) {
  if (value.as_count() <= most) return value.as_int();
  throw Error(fmt::format("{} is too large", with_commas(value.as_int())),
              {.where = value.origin(), .works = fmt::format("up to {}", most)});
}

std::int64_t size_or_one(const Data& pin) { return pin.is_null() ? 1 : count_up_to(pin, max_gpus); }

std::string word_among(const Data& value, std::string_view what, const std::vector<std::string>& words) {
  std::string word = lower(value.is_text() ? value.as_text() : value.json());
  if (contains(words, word)) return word;
  throw Error(fmt::format("unknown {} `{}`", what, word), {.where = value.origin(), .works = suggest(word, words)});
}

/// The multiples of `step` on either side of `near`.
std::string multiples_near(std::int64_t near, std::int64_t step) {
  const std::int64_t below = near - near % step;
  return below == 0 ? std::to_string(step) : fmt::format("{} or {}", below, below + step);
}

std::int64_t data_ranks(const Constraints& constraints, const ParallelConfig& layout) {
  const std::int64_t others = layout.tp * layout.pp * layout.cp;
  const std::int64_t given = size_or_one(constraints.dp) * size_or_one(constraints.fsdp);
  if (others > max_gpus / given)
    throw Error(fmt::format("the layout has more than {} GPUs", with_commas(max_gpus)),
                {.where = constraints.tp.origin()});
  if (constraints.gpus.is_null())
    return constraints.dp.is_null() && constraints.fsdp.is_null() ? std::max(1L, layout.ep / layout.tp) : given;
  const std::int64_t gpus = size_or_one(constraints.gpus);
  if (constraints.dp.is_null() ? gpus % (others * given) == 0 : gpus == others * given) return gpus / others;
  throw Error(
      fmt::format("{} cannot be laid out as tp {} × pp {} × cp {}{}", plural(gpus, "GPU"), layout.tp, layout.pp,
                  layout.cp, constraints.dp.is_null() && given == 1 ? "" : fmt::format(" × dp {}", given)),
      {.where = constraints.gpus.origin(),
       .cause = "GPUs = tp × pp × dp × cp",
       .works = (constraints.dp.is_null() ? multiples_near(gpus, others * given) : std::to_string(others * given)) +
                " GPUs"});
}

}  // namespace

ParallelConfig layout_from(const Constraints& constraints) {
  ParallelConfig layout{.tp = size_or_one(constraints.tp),
                        .pp = size_or_one(constraints.pp),
                        .vpp = size_or_one(constraints.vpp),
                        .cp = constraints.cp.is_null() ? 1 : count_up_to(constraints.cp, max_cp),
                        .ep = size_or_one(constraints.ep),
                        .micro_batch = size_or_one(constraints.micro_batch)};
  layout.dp = data_ranks(constraints, layout);
  layout.sequence_parallel =
      layout.tp > 1 && !constraints.sequence_parallel.is_null() && constraints.sequence_parallel.as_bool();
  if (!constraints.fsdp.is_null()) {
    layout.zero = 3;
    layout.replicas = layout.dp / constraints.fsdp.as_int();
  }
  if (!constraints.zero.is_null()) layout.zero = zero_from(constraints.zero);
  if (!constraints.recompute.is_null()) layout.recompute = recompute_from(constraints.recompute);
  if (layout.vpp > 1 && layout.pp == 1)
    throw Error("one stage cannot be interleaved",
                {.where = constraints.vpp.origin(), .works = "vpp 1, or pp 2 or more"});
  if (layout.deals_experts_evenly()) return layout;
  std::vector<std::string> sizes;
  ParallelConfig other = layout;
  for (other.ep = 1; other.ep <= layout.dp * layout.tp; ++other.ep) {
    if (other.deals_experts_evenly()) sizes.push_back(std::to_string(other.ep));
  }
  throw Error(fmt::format("ep {} does not fit into dp {} × tp {}", layout.ep, layout.dp, layout.tp),
              {.where = constraints.ep.origin(),
               .cause = "ep reuses the ranks of dp, then of tp",
               .works = "ep " + join(sizes)});
}

void require_trainable(const ParallelConfig& layout, const Training& training, const std::string& where) {
  if (const std::int64_t round = layout.dp * layout.micro_batch; training.global_batch % round != 0) {
    throw Error(fmt::format("a global batch of {} does not divide over dp {} × micro-batch {}", training.global_batch,
                            layout.dp, layout.micro_batch),
                {.where = where, .works = "a global batch of " + multiples_near(training.global_batch, round)});
  }
  if (layout.gpus() > training.gpu.per_node && training.gpu.network_bytes_per_s == 0) {
    throw Error(fmt::format("{} GPUs need a network, and {} names none", layout.gpus(), training.gpu.name),
                {.works = fmt::format("`network_gb_per_s` in its file, or up to {} GPUs", training.gpu.per_node)});
  }
}

Recompute recompute_from(const Data& word) {
  // `balance` says `select`, as MindFormers does.
  if (word == Data(name_of(Recompute::select))) return Recompute::select;
  const std::string kind = word_among(word, "recomputation", {"none", "selective", "full"});
  return kind == "none" ? Recompute::none : kind == "full" ? Recompute::full : Recompute::select;
}

std::int64_t zero_from(const Data& level) { return std::stoi(word_among(level, "ZeRO stage", {"0", "1", "2", "3"})); }

bool is_fp8(const Data& precision) {
  return !precision.is_null() && word_among(precision, "precision", {"bf16", "fp16", "fp8"}) == "fp8";
}

std::int64_t seq_from(const Data& tokens) { return count_up_to(tokens, max_seq); }

Training training_from(Gpu gpu, const TrainerProfile& profile, const Data& seq, const Data& global_batch,
                       const Data& precision, const Data& attention) {
  if (is_fp8(precision) && gpu.fp8_flops == 0)
    throw Error(fmt::format("{} has no fp8", gpu.name), {.where = precision.origin(), .works = "bf16, or another GPU"});
  const std::string kernel =
      attention.is_null() ? "fused" : word_among(attention, "attention", {"fused", "plain", "flash", "unfused"});
  return {.gpu = std::move(gpu),
          .profile = profile,
          .seq = seq_from(seq),
          .global_batch = count_up_to(global_batch, max_global_batch),
          .fp8 = is_fp8(precision),
          .plain_attention = kernel == "plain" || kernel == "unfused"};
}

std::string_view word_for(Recompute kind) { return kind == Recompute::select ? "selective" : name_of(kind); }

std::string to_string(const ParallelConfig& layout) {
  std::vector<std::string> axes;
  for (const auto& [axis, size] :
       {std::pair("tp", layout.tp), {"pp", layout.pp}, {"dp", layout.dp}, {"cp", layout.cp}}) {
    if (size > 1) axes.push_back(fmt::format("{} {}", axis, size));
  }
  std::vector<std::string> words{axes.empty() ? "one GPU" : join(axes, " × ")};
  if (layout.vpp > 1) words.push_back(fmt::format("vpp {}", layout.vpp));
  if (layout.ep > 1) words.push_back(fmt::format("ep {}", layout.ep));
  if (layout.sequence_parallel) words.emplace_back("sequence parallel");
  words.push_back(fmt::format("ZeRO {}{}", layout.zero,
                              layout.replicas > 1 ? fmt::format(" in {} replicas", layout.replicas) : ""));
  words.push_back(fmt::format("micro-batch {}", layout.micro_batch));
  if (layout.recompute != Recompute::none) words.push_back(fmt::format("{} recomputation", word_for(layout.recompute)));
  return join(words);
}

Data to_data(const ParallelConfig& layout) {
  return {{"tp", layout.tp},
          {"pp", layout.pp},
          {"vpp", layout.vpp},
          {"dp", layout.dp},
          {"cp", layout.cp},
          {"ep", layout.ep},
          {"sequence_parallel", layout.sequence_parallel},
          {"zero", layout.zero},
          {"micro_batch", layout.micro_batch},
          {"recompute", word_for(layout.recompute)}};
}

}  // namespace shardwright::cost
