// Which plugins a registry has met, and which of them registered what.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <mutex>
#include <shardwright/error.hpp>
#include <shardwright/registry.hpp>
#include <string>
#include <vector>

namespace shardwright {

class Ledger {
 public:
  struct Plugin {
    std::string name;
    std::filesystem::path path;
    /// Why it is not loaded; empty if it is.
    std::string skipped{};
  };

  struct Claim {
    std::string category;
    std::string name;
    /// The file of the plugin that made it.
    std::string owner;
  };

  static Ledger& of(Registry& registry);
  static const Ledger& of(const Registry& registry);
  /// Runs a plugin's entry point. What it registers, modes included, is recorded under `owner`.
  static void run_entry(Registry& registry, const std::string& owner, const std::function<void(Registry&)>& entry);

  /// The core comes first.
  std::vector<Plugin> plugins;
  /// In the order made.
  const std::vector<Claim>& claims() const { return claims_; }
  const std::string& owner(std::string_view category, const std::string& name) const;

  /// What `of_file` gives for each loaded plugin, joined. The first job to ask works it out for all later ones.
  std::string fingerprint(const std::function<std::string(const std::filesystem::path&)>& of_file) const;

  /// Does nothing if the name is already claimed.
  void claim(std::string_view category, const std::string& name);
  /// For a name that is claimed a second time.
  Error clash(std::string_view category, const std::string& name) const;

 private:
  void claim_new_modes(const Registry& registry);

  std::map<std::pair<std::string, std::string>, std::string> owners_;
  std::vector<Claim> claims_;
  mutable std::mutex mutex_;
  mutable std::string fingerprint_;
  std::string running_ = "the embedding program";
};

}  // namespace shardwright
