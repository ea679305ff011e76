#include "registry/ledger.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "registry/mode_clash.hpp"

namespace shardwright {
namespace {

constexpr std::string_view mode_category = "mode";

template <class Table, class Visit>
void for_each_mode(Table& registry, const std::vector<std::string>& kinds, const Visit& visit) {
  for (const std::string& kind : kinds) {
    auto& table = registry.patterns(kind);
    for (const std::string& pattern : table.patterns()) {
      for (const std::string& mode : table.modes(pattern)) visit(table, pattern, mode, mode_claim(kind, pattern, mode));
    }
  }
}

}  // namespace

void Ledger::register_as(Registry& registry, const std::string& owner, const std::function<void(Registry&)>& add) {
  Ledger& ledger = of(registry);
  const std::string outer = std::exchange(ledger.running_, owner);
  add(registry);
  ledger.running_ = outer;
}

void Ledger::run_entry(Registry& registry, const std::string& owner, const std::function<void(Registry&)>& entry) {
  register_as(registry, owner, [&](Registry& into) {
    Ledger& ledger = of(into);
    try {
      entry(into);
    } catch (const ModeClash& clash) {
      ledger.claim_new_modes(into);
      throw ledger.clash(mode_category, clash.claim);
    }
    ledger.claim_new_modes(into);
  });
}

std::vector<std::string> Ledger::names(std::string_view category, bool with_replaced) const {
  std::vector<std::string> names;
  for (auto at = numbers_.lower_bound({std::string(category), ""}); at != numbers_.end() && at->first.first == category;
       ++at) {
    if (with_replaced || !at->first.second.starts_with(shipped_prefix)) names.push_back(at->first.second);
  }
  return names;
}

const std::string& Ledger::owner(std::string_view category, const std::string& name) const {
  return claims_[numbers_.at({std::string(category), claimed_as(category, name)})].owner;
}

bool Ledger::is_builtin(std::string_view category, const std::string& name) const {
  const std::string& file = owner(category, name);
  return std::ranges::any_of(plugins, [&](const Plugin& one) { return one.is_builtin && one.path.native() == file; });
}

bool Ledger::is_shipped(std::string_view category, const std::string& name) const {
  const auto found = numbers_.find({std::string(category), claimed_as(category, name)});
  return found != numbers_.end() && found->second < shipped_claims_;
}

bool Ledger::is_replaced(std::string_view category, const std::string& name) const {
  return has_replaced_ && numbers_.contains({std::string(category), shipped_prefix + name});
}

std::string Ledger::claimed_as(std::string_view category, const std::string& name) const {
  if (!name.starts_with(shipped_prefix)) return name;
  std::string plain = name.substr(std::string_view(shipped_prefix).size());
  return is_shipped(category, plain) ? plain : name;
}

void Ledger::replace(std::string_view category, const std::string& name) {
  if (!is_shipped(category, name)) throw clash(category, name);
  has_replaced_ = true;
  for (Claim& one : claims_) {
    const bool is_its_mode =
        category == Layer::category && one.category == mode_category && one.name.starts_with(name + "/");
    if (!is_its_mode && (one.category != category || one.name != name)) continue;
    const std::size_t number = numbers_.extract({one.category, one.name}).mapped();
    one.name.insert(0, shipped_prefix);
    numbers_[{one.category, one.name}] = number;
  }
}

std::string Ledger::fingerprint(const std::function<std::string(const std::filesystem::path&)>& of_file) const {
  const std::lock_guard lock(mutex_);
  if (!fingerprint_.empty()) return fingerprint_;
  std::string all;
  for (const Plugin& plugin : plugins) all += plugin.skipped.empty() ? of_file(plugin.path) : "";
  return fingerprint_ = all;
}

void Ledger::claim(std::string_view category, const std::string& name) {
  if (numbers_.try_emplace({std::string(category), name}, claims_.size()).second)
    claims_.push_back({std::string(category), name, running_});
}

Error Ledger::clash(std::string_view category, const std::string& name) const {
  return Error(fmt::format("two plugins claim the {} `{}`", category, name),
               {.cause = fmt::format("{} registered it, and so does {}", owner(category, name), running_),
                .works = "load only one of them, or rename one's"});
}

void Ledger::claim_new_modes(const Registry& registry) {
  std::vector<std::string> kinds = registry.all_names<Layer>();
  // A shipped plugin gives modes only to its own layers, and there are many of both.
  if (shipped_claims_ == 0)
    std::erase_if(kinds, [&](const std::string& kind) { return owner(Layer::category, kind) != running_; });
  for_each_mode(registry, kinds,
                [&](const Patterns& table, const auto& pattern, const auto& mode, const std::string& name) {
                  if (!table.yields(pattern, mode) && yielding_modes_.erase(name) > 0)
                    claims_[numbers_.at({std::string(mode_category), name})].owner = running_;
                  claim(mode_category, name);
                });
}

void Ledger::end_shipped(Registry& registry) {
  Ledger& ledger = of(registry);
  ledger.shipped_claims_ = ledger.claims_.size();
  // Shipped layers must go on getting the modes that they default to, or hand to their children.
  std::set<std::string> handed_down{Patterns::replicate};
  const std::vector<std::string> kinds = registry.all_names<Layer>();
  for_each_mode(registry, kinds,
                [&](const Patterns& table, const auto& pattern, const auto& mode, const std::string& /*name*/) {
                  for (const auto& entry : table.placements(pattern, mode)) handed_down.insert(entry.second.child_mode);
                });
  for_each_mode(registry, kinds, [&](Patterns& table, const auto& pattern, const auto& mode, const std::string& name) {
    if (handed_down.contains(mode) || mode == table.default_mode(pattern)) return;
    table.yield(pattern, mode);
    ledger.yielding_modes_.insert(name);
  });
}

}  // namespace shardwright
