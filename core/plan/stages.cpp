#include "plan/stages.hpp"

#include <fmt/format.h>

#include <map>
#include <numeric>
#include <set>
#include <shardwright/checked.hpp>
#include <shardwright/planner.hpp>
#include <shardwright/text.hpp>

#include "model/facts.hpp"
#include "model/tree.hpp"

namespace shardwright {
namespace {

void require_counts(const Stages& stages, std::int64_t blocks, std::int64_t cells) {
  const Shape& sizes = *stages.counts;
  const std::int64_t total = std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0}, checked_add);
  if (std::ssize(sizes) == cells && total == blocks && std::ranges::min(sizes) >= 0) return;
  throw Error(fmt::format("the stage plan puts {} in {}", plural(total, "block"), plural(std::ssize(sizes), "cell")),
              {.where = stages.where,
               .cause = fmt::format("the model has {}, and pp × vpp is {}", plural(blocks, "block"), cells),
               .works = "one count for each cell, in the order that the model runs through them"});
}

/// Moves cells from running order to their places. What follows the blocks goes in the last cell, so if the model
/// ends on another stage than the last, empty cells are added up to that one.
std::vector<std::vector<std::string>> placed(std::vector<std::vector<std::string>> running, const Shape& places,
                                             std::int64_t pp) {
  if (places.empty()) return running;
  std::vector<std::vector<std::string>> cells(running.size() + (places.back() + 1) % pp);
  for (std::size_t k = 0; k < running.size(); ++k) cells[places[k]] = std::move(running[k]);
  return cells;
}

}  // namespace

std::vector<std::vector<std::string>> deal_blocks(const std::vector<std::string>& blocks, std::int64_t pp,
                                                  const Stages& stages) {
  const std::int64_t vpp = stages.vpp;
  const std::int64_t cells = checked_multiply(pp, vpp);
  if (stages.counts) require_counts(stages, std::ssize(blocks), cells);
  if (!stages.counts && cells > 1 && cells > std::ssize(blocks)) {
    throw Error(
        fmt::format("cannot deal {} over pp = {}{}", plural(std::ssize(blocks), "block"), pp,
                    vpp > 1 ? fmt::format(" × vpp = {}", vpp) : ""),
        {.cause = "each stage needs at least one layer in each of its chunks",
         .works = fmt::format("{} up to {}", vpp > 1 ? "pp × vpp" : "pp", std::max<std::size_t>(1, blocks.size()))});
  }
  std::vector<std::vector<std::string>> dealt;
  auto next = blocks.begin();
  for (std::int64_t k = 0; k < cells; ++k) {
    const std::int64_t size =
        stages.counts ? (*stages.counts)[static_cast<std::size_t>(k)] : deal({0, std::ssize(blocks)}, cells, k).size();
    dealt.emplace_back(next, next + size);
    next += size;
  }
  return placed(std::move(dealt), stages.places, pp);
}

std::map<std::string, std::int64_t> cells_of(const Module& root, const std::vector<std::vector<std::string>>& cells) {
  std::map<std::string, std::int64_t> blocks_to_come;
  for (std::size_t k = 0; k < cells.size(); ++k) {
    for (const std::string& path : cells[k]) blocks_to_come[path] = static_cast<std::int64_t>(k);
  }
  std::set<std::string> run_by_family;
  for (const auto& [role, declared] : root.roles) {
    // A root that is a layer has its own parameters on every stage.
    if (root.steps || !root.find_as<Parameter>(declared.path)) run_by_family.insert(declared.path);
  }

  std::map<std::string, std::int64_t> placed_at;
  std::int64_t reached = 0;
  walk("", root, [&](const std::string& path, const NodePtr& node) {
    if (contains(facts_of(root).towers, path)) {
      placed_at[path] = 0;
      return false;
    }
    const auto block = blocks_to_come.extract(path);
    const bool is_list = node_as<Module>(*node) == nullptr && node_as<Parameter>(*node) == nullptr;
    if (is_list || (!block && !run_by_family.contains(path))) return true;
    const std::int64_t cell = placed_at[path] = block ? block.mapped() : reached;
    reached = blocks_to_come.empty() ? std::ssize(cells) - 1 : cell;
    return false;
  });
  return placed_at;
}

}  // namespace shardwright
