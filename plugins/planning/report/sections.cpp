#include "report/sections.hpp"

#include <fmt/format.h>

#include <map>
#include <set>
#include <shardwright/spec_data.hpp>
#include <shardwright/text.hpp>

#include "report/charts.hpp"
#include "report/timeline.hpp"

namespace shardwright::report {
namespace {

constexpr std::size_t max_rows = 2000;

using Alike = std::vector<const Data*>;

/// Entries that differ only in the numbers within their `name`, and in `ignored`, in the order of the first of each.
std::vector<Alike> folded(const Data& entries, const char* name, const char* ignored) {
  std::vector<Alike> groups;
  std::map<std::string, std::size_t> numbers;
  for (const Data& entry : entries.as_list()) {
    Data form = entry;
    form.set(name, without_numbers(entry.text(name)));
    form.set(ignored, {});
    const auto [number, is_new] = numbers.emplace(form.json(), groups.size());
    if (is_new) groups.emplace_back();
    groups[number->second].push_back(&entry);
  }
  return groups;
}

std::string name_for(const Alike& group, const char* name) {
  std::vector<std::string> names;
  for (const Data* entry : group) names.push_back(entry->text(name));
  return some_of(fold_numbered(names));
}

Cell count_of(const Alike& group) { return {with_commas(std::ssize(group)), static_cast<double>(group.size())}; }

void add_weights_by_stage(Page& page, const Data& plan) {
  const Shape bytes = plan["bytes_per_rank"].as_ints();
  const std::int64_t stages = mesh_from(plan["mesh"]).size("pp");
  const std::int64_t ranks = std::ssize(bytes) / stages;
  const bool is_large = std::ranges::max(bytes) >= 1'000'000'000;
  std::vector<Bar> bars;
  for (std::int64_t stage = 0; stage < stages; ++stage) {
    const std::int64_t most = *std::max_element(bytes.begin() + stage * ranks, bytes.begin() + (stage + 1) * ranks);
    bars.push_back({fmt::format("stage {}", stage), {static_cast<double>(most) / (is_large ? 1e9 : 1e6)}});
  }
  page.heading("Memory by stage");
  page.figure(stacked_bars({"weights on the fullest rank"}, bars, is_large ? "GB" : "MB", 0));
}

void add_collectives(Page& page, const Data& collectives, const std::string& heading) {
  std::vector<std::vector<Cell>> rows;
  for (const Alike& group : folded(collectives, "module", "is_weight")) {
    const Data& one = *group.front();
    rows.push_back({name_for(group, "module"), count_of(group), one.text("kind"), join(one["axes"].as_texts(), " × "),
                    bracketed(one["shape"].as_ints()),
                    Cell(human_bytes(one["bytes"].as_int()), one["bytes"].as_real())});
  }
  if (rows.empty()) return;
  page.heading(heading);
  page.table({"module", "count", "collective", "over", "tensor", "bytes"}, rows);
}

void add_gradient_sums(Page& page, const Data& plan) {
  std::vector<std::vector<Cell>> rows;
  for (const Alike& group : folded(plan["gradient_sums"], "weight", "why")) {
    const Data& one = *group.front();
    std::vector<std::string> holders;
    for (const Data& ranks : one["holders"].as_list()) holders.push_back(number_ranges(ranks.as_ints()));
    rows.push_back({name_for(group, "weight"), count_of(group), one.text("kind"), join(one["axes"].as_texts(), " × "),
                    holders.empty() ? "all" : some_of(holders, 4),
                    Cell(human_bytes(one["bytes"].as_int()), one["bytes"].as_real())});
  }
  if (rows.empty()) return;
  page.heading("Gradients that are summed");
  if (const std::int64_t replicas = plan["replicas"].as_int(); replicas > 1)
    page.paragraph(fmt::format("For the mean over replicas, every gradient is then divided by {}.", replicas));
  page.table({"weight", "count", "kind", "over", "among", "bytes"}, rows);
}

}  // namespace

void add_tensor_cuts(Page& page, const Data& plan) {
  const Mesh mesh = mesh_from(plan["mesh"]);
  const std::vector<Alike> groups = folded(plan["tensors"], "name", "stages");
  std::vector<std::vector<Cell>> rows;
  for (const Alike& group : groups) {
    if (rows.size() == max_rows) break;
    const Data& tensor = *group.front();
    Shape shape = tensor["shape"].as_ints();
    Spec spec = spec_from(tensor["spec"]);
    if (const Data& stack = tensor["stack"]; !stack.is_null()) {
      // One entry stands for a stack of like tensors, which is drawn as a first dim.
      const Member member{0, stack["count"].as_int(), stack["axes"].as_texts()};
      shape.insert(shape.begin(), member.count);
      spec.dims.insert(spec.dims.begin(), {member.cut()});
    }
    for (auto& cuts : spec.dims) std::erase_if(cuts, [&](const Cut& cut) { return mesh.size(cut.axes) == 1; });
    std::set<std::int64_t> stages;
    for (const Data* member : group) {
      for (const std::int64_t stage : (*member)["stages"].as_ints()) stages.insert(stage);
    }
    rows.push_back({name_for(group, "name"), count_of(group), lower(tensor.text("dtype")),
                    Cell(bracketed(shape), static_cast<double>(count(shape))),
                    cut_axes(spec).empty() ? "replicated" : to_string(spec), cut_picture(spec, shape, mesh),
                    number_ranges({stages.begin(), stages.end()})});
  }
  page.heading("How each tensor is cut");
  page.paragraph("The first dim runs down. Each colour is another rank, and grey is on all of them.");
  if (groups.size() > max_rows)
    page.paragraph(fmt::format("These are the first {} of {} rows.", max_rows, groups.size()));
  page.table({"tensor", "count", "dtype", "shape", "cut", "shards", "stage"}, rows);
}

std::string plan_page(const std::string& title, const Data& plan) {
  Page page(title);
  add_weights_by_stage(page, plan);
  add_tensor_cuts(page, plan);
  add_collectives(page, plan["collectives"], "Collectives of one forward pass");
  add_collectives(page, plan["backward_collectives"], "Collectives of its backward pass");
  add_gradient_sums(page, plan);
  return page.html();
}

void add_timeline(Page& page, const pipeline::TaskGraph& graph, const pipeline::Timeline& timeline, double limit_mb,
                  std::int64_t micro_batches) {
  page.heading("Pipeline timeline");
  if (!is_drawable(graph)) {
    page.paragraph("The step has too many tasks to draw.");
    return;
  }
  const std::int64_t drawn = graph.shape().micro_batches;
  const std::string title = drawn == micro_batches ? fmt::format("{}, {} micro-batches", graph.name(), drawn)
                                                   : fmt::format("{}, with {} of the {} micro-batches", graph.name(),
                                                                 drawn, with_commas(micro_batches));
  page.figure({timeline_svg(graph, timeline, limit_mb, title)});
}

}  // namespace shardwright::report
