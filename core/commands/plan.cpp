// plan: each tensor's cut, the bytes on each rank, and the collectives.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>
#include <set>
#include <shardwright/spec_data.hpp>
#include <shardwright/text.hpp>

#include "commands/commands.hpp"
#include "commands/plan_traffic.hpp"
#include "job/input.hpp"
#include "job/single_files.hpp"
#include "plan/load.hpp"

namespace shardwright {
namespace {

using Rows = std::vector<std::vector<std::string>>;

constexpr std::size_t max_rank_rows = 16;

std::string shard_text(const PlannedTensor& tensor, const Mesh& mesh) {
  const auto [least, most] = shard_sizes(tensor, mesh);
  std::vector<std::string> sizes;
  for (std::size_t d = 0; d < least.size(); ++d)
    sizes.push_back(least[d] == most[d] ? std::to_string(most[d]) : fmt::format("{}-{}", least[d], most[d]));
  return "[" + join(sizes) + "]";
}

std::string cut_text(const PlannedTensor& tensor, const Mesh& mesh) {
  Spec spec = tensor.spec;
  for (auto& cuts : spec.dims) std::erase_if(cuts, [&](const Cut& cut) { return mesh.size(cut.axes) == 1; });
  if (mesh.size(tensor.member.axes) == 1) return cut_axes(spec).empty() ? "replicated" : to_string(spec);
  return fmt::format("dealt over {}{}", join(tensor.member.axes, "×"),
                     cut_axes(spec).empty() ? "" : ", " + to_string(spec));
}

/// Tensors that differ only in their layer's number share a row.
std::string tensor_table(const Plan& plan, const Alike& alike) {
  std::map<std::size_t, std::vector<std::size_t>> rows_by_first;
  for (const auto& group : alike) {
    std::map<std::string, std::size_t> firsts;
    for (const std::size_t t : group)
      rows_by_first[firsts.emplace(without_numbers(plan.tensors[t].name), t).first->second].push_back(t);
  }
  const bool staged = plan.mesh.size("pp") > 1;
  Rows rows{{"tensor", "dtype", "shape", "cut", "shard", staged ? "stage" : ""}};
  for (const auto& [first, members] : rows_by_first) {
    std::vector<std::string> names;
    std::set<std::int64_t> stages;
    for (const std::size_t t : members) {
      names.push_back(plan.tensors[t].name);
      stages.insert(plan.tensors[t].stages.begin(), plan.tensors[t].stages.end());
    }
    const PlannedTensor& tensor = plan.tensors[first];
    rows.push_back({fold_numbered(names).front(), lower(name_of(tensor.dtype)), bracketed(tensor.shape),
                    cut_text(tensor, plan.mesh), shard_text(tensor, plan.mesh),
                    staged ? number_ranges({stages.begin(), stages.end()}) : ""});
  }
  std::string text = aligned(rows);
  for (const auto& [use, name] : plan.ties) text += fmt::format("{} is tied to {}\n", use, name);
  return text;
}

/// Neighbouring ranks of a stage that read the same share a row. If that is still too long, whole stages do.
std::string rank_table(const Plan& plan, const Shape& bytes) {
  const std::int64_t pp = plan.mesh.size("pp");
  const std::int64_t per_stage = std::ssize(bytes) / pp;
  Rows rows;
  for (const bool by_stage : {false, true}) {
    rows = {{"ranks", "weights each", pp > 1 ? "stage" : "", pp > 1 ? "blocks" : ""}};
    for (std::int64_t first = 0, end = 1; first < std::ssize(bytes); first = end++) {
      const auto size_at = [&](std::int64_t rank) { return human_bytes(bytes[static_cast<std::size_t>(rank)]); };
      while (end % per_stage != 0 && (by_stage || size_at(end) == size_at(first))) ++end;
      const auto [least, most] = std::minmax_element(bytes.begin() + first, bytes.begin() + end);
      std::vector<std::string> blocks;
      for (auto k = static_cast<std::size_t>(first / per_stage); pp > 1 && k < plan.cells.size();
           k += static_cast<std::size_t>(pp)) {
        blocks.insert(blocks.end(), plan.cells[k].begin(), plan.cells[k].end());
      }
      rows.push_back({end - first == 1 ? std::to_string(first) : fmt::format("{}-{}", first, end - 1),
                      human_bytes(*least) == human_bytes(*most)
                          ? human_bytes(*most)
                          : fmt::format("{} to {}", human_bytes(*least), human_bytes(*most)),
                      pp > 1 ? std::to_string(first / per_stage) : "", join(fold_numbered(blocks))});
    }
    if (rows.size() <= max_rank_rows + 1) break;
  }
  const auto fullest = std::ranges::max_element(bytes);
  return aligned(rows) + fmt::format("imbalance {:.1f}%: the fullest is rank {}, with {}\n", 100 * imbalance(bytes),
                                     fullest - bytes.begin(), human_bytes(*fullest));
}

Data plan_data(const Plan& plan, const Shape& bytes) {
  Data::List tensors;
  for (const PlannedTensor& tensor : plan.tensors) {
    // The first of a stack stands for all.
    if (tensor.member.index > 0) continue;
    tensors.push_back({{"name", tensor.name},
                       {"dtype", name_of(tensor.dtype)},
                       {"shape", tensor.shape},
                       {"spec", to_data(tensor.spec)},
                       {"stages", tensor.stages}});
    if (tensor.member != Member{})
      tensors.back().set("stack", {{"count", tensor.member.count}, {"axes", tensor.member.axes}});
  }
  return {{"family", plan.family.empty() ? Data() : Data(plan.family)},
          {"mesh", to_data(plan.mesh)},
          {"ranks", plan.mesh.ranks()},
          {"bytes_per_rank", bytes},
          {"imbalance", imbalance(bytes)},
          {"cells", plan.cells},
          {"ties", Data::Table(plan.ties.begin(), plan.ties.end())},
          {"tensors", std::move(tensors)}};
}

}  // namespace

Result plan_command(const Context& context) {
  const Data& report = context.settings["report"];
  const Input input(context, "model");
  guard_files(context, Data::List(1, report));
  const Model model = input.prepared(Joining::carry);
  const Plan plan = input.plan_of(model);
  for (const std::string& note : plan.notes) context.work.note(note);
  const Alike alike = alike_tensors(plan);
  const Shape bytes = bytes_per_rank(plan, alike);
  const std::string title = fmt::format("{} ({}) on {}", input.label(), plan.family.empty() ? "no family" : plan.family,
                                        to_string(plan.mesh));
  Result result{.data = plan_data(plan, bytes),
                .text = fmt::format("{}\n\n{}\n{}", title, tensor_table(plan, alike), rank_table(plan, bytes))};
  const Shape even = even_sizes(model, plan, "tp");
  result.data.set("even_tp", even);
  if (!even.empty()) result.text += fmt::format("tp = {} cut the blocks evenly\n", fmt::join(even, ", "));
  add_traffic(context, model, plan, result);
  if (!report.is_null()) write_file(context, report, context.registry.get<Report>("plan").page(title, result.data));
  return result;
}

}  // namespace shardwright
