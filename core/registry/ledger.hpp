// Which plugins a registry has met, and which of them registered what.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <shardwright/error.hpp>
#include <shardwright/registry.hpp>
#include <string>
#include <vector>

namespace shardwright {

inline constexpr const char* shipped_prefix = "shipped:";

class Ledger {
 public:
  struct Plugin {
    std::string name;
    std::filesystem::path path;
    /// Why it is not loaded; empty if it is.
    std::string skipped{};
    /// A part of the host: no job can leave it out, and its errors need no label.
    bool is_builtin = false;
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
  /// The same for what adds no modes, which is quicker.
  static void register_as(Registry& registry, const std::string& owner, const std::function<void(Registry&)>& add);

  /// The core comes first.
  std::vector<Plugin> plugins;
  /// In the order made.
  const std::vector<Claim>& claims() const { return claims_; }
  /// Sorted.
  std::vector<std::string> names(std::string_view category, bool with_replaced = false) const;
  const std::string& owner(std::string_view category, const std::string& name) const;
  bool is_builtin(std::string_view category, const std::string& name) const;

  /// What is registered from here on is a user's.
  static void end_shipped(Registry& registry);
  bool is_shipped(std::string_view category, const std::string& name) const;
  bool is_replaced(std::string_view category, const std::string& name) const;
  /// `shipped:NAME` is plain NAME where nothing has replaced it.
  std::string claimed_as(std::string_view category, const std::string& name) const;
  /// Frees a name for a user's plugin. Throws unless a shipped one has it.
  void replace(std::string_view category, const std::string& name);

  /// What `of_file` gives for each loaded plugin, joined. The first job to ask works it out for all later ones.
  std::string fingerprint(const std::function<std::string(const std::filesystem::path&)>& of_file) const;

  /// Does nothing if the name is already claimed.
  void claim(std::string_view category, const std::string& name);
  /// For a name that is claimed a second time.
  Error clash(std::string_view category, const std::string& name) const;

 private:
  void claim_new_modes(const Registry& registry);

  /// Each claim's number, by category and name.
  std::map<std::pair<std::string, std::string>, std::size_t> numbers_;
  std::vector<Claim> claims_;
  std::size_t shipped_claims_ = 0;
  bool has_replaced_ = false;
  /// The shipped modes that no user's has replaced yet, and that one may.
  std::set<std::string> yielding_modes_;
  mutable std::mutex mutex_;
  mutable std::string fingerprint_;
  std::string running_ = "the embedding program";
};

}  // namespace shardwright
