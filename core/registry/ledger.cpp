#include "registry/ledger.hpp"

#include <fmt/format.h>

#include <utility>

#include "registry/mode_clash.hpp"

namespace shardwright {
namespace {

constexpr std::string_view mode_category = "mode";

}  // namespace

void Ledger::run_entry(Registry& registry, const std::string& owner, const std::function<void(Registry&)>& entry) {
  Ledger& ledger = of(registry);
  const std::string outer = std::exchange(ledger.running_, owner);
  try {
    entry(registry);
  } catch (const ModeClash& clash) {
    ledger.claim_new_modes(registry);
    throw ledger.clash(mode_category, clash.claim);
  }
  ledger.claim_new_modes(registry);
  ledger.running_ = outer;
}

const std::string& Ledger::owner(std::string_view category, const std::string& name) const {
  return owners_.at({std::string(category), name});
}

std::string Ledger::fingerprint(const std::function<std::string(const std::filesystem::path&)>& of_file) const {
  const std::lock_guard lock(mutex_);
  if (!fingerprint_.empty()) return fingerprint_;
  std::string all;
  for (const Plugin& plugin : plugins) all += plugin.skipped.empty() ? of_file(plugin.path) : "";
  return fingerprint_ = all;
}

void Ledger::claim(std::string_view category, const std::string& name) {
  if (owners_.try_emplace({std::string(category), name}, running_).second)
    claims_.push_back({std::string(category), name, running_});
}

Error Ledger::clash(std::string_view category, const std::string& name) const {
  return Error(fmt::format("two plugins claim the {} `{}`", category, name),
               {.cause = fmt::format("{} registered it, and so does {}", owner(category, name), running_),
                .works = "load only one of them, or rename one's"});
}

void Ledger::claim_new_modes(const Registry& registry) {
  for (const std::string& kind : registry.names<Layer>()) {
    const Patterns& table = registry.patterns(kind);
    for (const std::string& pattern : table.patterns()) {
      for (const std::string& mode : table.modes(pattern)) claim(mode_category, mode_claim(kind, pattern, mode));
    }
  }
}

}  // namespace shardwright
