#include "plan/stages.hpp"

#include <fmt/format.h>

#include <map>
#include <numeric>
#include <set>
#include <shardwright/error.hpp>

#include "base/text.hpp"
#include "model/tree.hpp"
#include "sharding/deal.hpp"

namespace shardwright {
namespace {

Shape checked_counts(const Data& counts, std::int64_t blocks, std::int64_t cells) {
  Shape sizes;
  for (const Data& size : counts.as_list()) sizes.push_back(size.as_count(0));
  const std::int64_t total = std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0}, checked_add);
  if (std::ssize(sizes) == cells && total == blocks) return sizes;
  throw Error(fmt::format("the stage plan puts {} in {}", plural(total, "block"), plural(std::ssize(sizes), "cell")),
              {.where = counts.origin(),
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

std::vector<std::string> blocks_of(const Module& root) {
  std::vector<std::string> blocks;
  walk("", root, [&](const std::string& path, const NodePtr& node) {
    const auto* module = dynamic_cast<const Module*>(node.get());
    if (module != nullptr && module->is_block) blocks.push_back(path);
    return module == nullptr || !module->is_block;
  });
  return blocks;
}

std::vector<std::vector<std::string>> deal_blocks(const std::vector<std::string>& blocks, std::int64_t pp,
                                                  std::int64_t vpp, const Data& pipeline) {
  const Data& counts = pipeline["layers"];
  const std::int64_t cells = checked_multiply(pp, vpp);
  const Shape sizes = counts.is_null() ? Shape{} : checked_counts(counts, std::ssize(blocks), cells);
  if (sizes.empty() && cells > 1 && cells > std::ssize(blocks)) {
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
        sizes.empty() ? deal({0, std::ssize(blocks)}, cells, k).size() : sizes[static_cast<std::size_t>(k)];
    dealt.emplace_back(next, next + size);
    next += size;
  }
  return placed(std::move(dealt), pipeline["places"].as_ints(), pp);
}

void assign_cells(Module& root, const std::vector<std::vector<std::string>>& cells) {
  std::map<std::string, std::int64_t> blocks_to_come;
  for (std::size_t k = 0; k < cells.size(); ++k) {
    for (const std::string& path : cells[k]) blocks_to_come[path] = static_cast<std::int64_t>(k);
  }
  std::set<std::string> run_by_family;
  for (const auto& entry : root.roles) run_by_family.insert(entry.second.path);

  std::int64_t reached = 0;
  walk("", root, [&](const std::string& path, const NodePtr& node) {
    auto* module = dynamic_cast<Module*>(node.get());
    const auto block = blocks_to_come.extract(path);
    if (module == nullptr || (!block && !run_by_family.contains(path))) return true;
    module->cell = block ? block.mapped() : reached;
    reached = blocks_to_come.empty() ? std::ssize(cells) - 1 : module->cell;
    for_each_node<Module>(*module, [&](Module& inner) { inner.cell = module->cell; });
    return false;
  });
}

}  // namespace shardwright
