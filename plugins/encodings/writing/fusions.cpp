#include "fusions.hpp"

#include <algorithm>
#include <set>

namespace shardwright::encodings {
namespace {

/// Modules below one parent.
struct Fusion {
  std::vector<std::string> always;
  std::vector<std::string> if_there{};
};

/// A module joins the first that fits.
const std::vector<Fusion>& known_fusions() {
  static const std::vector<Fusion> fusions{
      // Kimi's delta attention.
      {{"q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj"}, {"g_proj"}},
      {{"q_proj", "k_proj", "v_proj", "b_proj", "forget_gate.f_a_proj"}, {"g_proj"}},
      // Some of Gemma 4's layers use their keys as values.
      {{"q_proj", "k_proj"}, {"v_proj"}},
      {{"gate_proj", "up_proj"}},
      {{"w1", "w3"}},
      // Latent attention, under transformers' names and under Mistral's and DeepSeek's.
      {{"q_a_proj", "kv_a_proj_with_mqa"}, {"g_proj"}},
      {{"wq_a", "wkv_a_with_mqa"}},
      {{"q_a_proj", "kv_proj"}},
      {{"wq_a", "wkv"}},
      // Sparse attention's compressors and indexers.
      {{"kv_proj", "gate_proj"}},
      {{"wkv", "wgate"}},
      {{"wk", "weights_proj"}},
      // llmcompressor does not know the rest, so vLLM takes one of its scales for the other's.
      {{"in_proj_qkv", "in_proj_z"}},
      {{"in_proj_b", "in_proj_a"}},
      {{"wq", "wk", "wv"}},
      {{"c_fc_0", "c_fc_1"}},
  };
  return fusions;
}

}  // namespace

std::vector<std::vector<std::string>> fused_among(const std::vector<std::string>& weights) {
  std::set<std::string> left(weights.begin(), weights.end());
  std::vector<std::vector<std::string>> sets;
  for (const Fusion& fusion : known_fusions()) {
    // Stacks of experts are parameters of their parent.
    for (const std::string ending : {".weight", ""}) {
      const std::string first = "." + fusion.always.front() + ending;
      for (const std::string& weight : weights) {
        if (!weight.ends_with(first)) continue;
        const std::string parent = weight.substr(0, weight.size() - first.size() + 1);
        const auto is_left = [&](const std::string& module) { return left.contains(parent + module + ending); };
        if (!std::ranges::all_of(fusion.always, is_left)) continue;
        std::vector<std::string>& set = sets.emplace_back();
        for (const auto* modules : {&fusion.always, &fusion.if_there}) {
          for (const std::string& module : *modules) {
            if (left.erase(parent + module + ending) > 0) set.push_back(parent + module + ending);
          }
        }
      }
    }
  }
  return sets;
}

}  // namespace shardwright::encodings
