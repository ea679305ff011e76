// The ways in which a layer kind may be cut: compute pattern → mode → a placement for each parameter.
#pragma once

#include <map>
#include <memory>
#include <shardwright/export.hpp>
#include <string>
#include <vector>

namespace shardwright {

/// A parameter's spec, in terms of its dims' names, and so for any sizes and any storage order.
struct Placement {
  struct DimCut {
    std::string dim;
    std::vector<std::string> axes;

    bool operator==(const DimCut&) const = default;
  };

  std::vector<DimCut> cuts{};
  /// For a child module instead of a parameter: the mode, of the same compute pattern, that it takes.
  std::string child_mode{};

  /// Cuts one more dim: `cut("out", {"y"}).cut("in", {"x"})`.
  Placement cut(std::string dim, std::vector<std::string> axes) const {
    Placement more = *this;
    more.cuts.push_back({std::move(dim), std::move(axes)});
    return more;
  }

  bool operator==(const Placement&) const = default;
};

inline Placement replicated() { return {}; }
inline Placement cut(std::string dim, std::vector<std::string> axes = {"tp"}) {
  return Placement{}.cut(std::move(dim), std::move(axes));
}
inline Placement in_mode(std::string mode) { return {.child_mode = std::move(mode)}; }

/// By the name of the parameter or child.
using Placements = std::map<std::string, Placement>;

/// One layer kind's table. Every compute pattern in it also has the mode `replicate`.
class SHARDWRIGHT_API Patterns {
 public:
  static constexpr const char* default_pattern = "tp1d";
  static constexpr const char* replicate = "replicate";

  /// `parameters` are the parameters and children that may be cut. A layer's others stay whole.
  Patterns(std::string kind, std::vector<std::string> parameters);
  ~Patterns();
  Patterns(const Patterns&) = delete;
  Patterns& operator=(const Patterns&) = delete;

  /// Adds a mode, which must place exactly the kind's parameters. A pattern's first mode is its default.
  Patterns& pattern(const std::string& pattern, const std::string& mode, Placements placements);
  Patterns& default_mode(const std::string& pattern, const std::string& mode);

  /// Axes that belong to a pattern though they cut no parameter. Like every such axis, they cut the batch.
  Patterns& batch_axes(const std::string& pattern, std::vector<std::string> axes);

  const std::vector<std::string>& parameters() const;
  std::vector<std::string> patterns() const;
  bool has(const std::string& pattern) const;
  bool has(const std::string& pattern, const std::string& mode) const;

  // These throw for a pattern or mode that does not exist, listing those that do.
  std::vector<std::string> modes(const std::string& pattern) const;
  const std::string& default_mode(const std::string& pattern) const;
  const Placements& placements(const std::string& pattern, const std::string& mode) const;
  /// A pattern's axes, sorted. A job's `axes` replaces them in this order.
  std::vector<std::string> axes(const std::string& pattern) const;

 private:
  friend class Ledger;
  /// Lets the next plugin that registers this mode replace it.
  void yield(const std::string& pattern, const std::string& mode);
  bool yields(const std::string& pattern, const std::string& mode) const;

  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardwright
