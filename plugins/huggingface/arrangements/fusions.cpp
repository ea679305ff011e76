// Modules whose rows lie in one tensor in transformers' files and in several in its memory, or the other way round.
#include <fmt/format.h>

#include <numeric>
#include <set>
#include <shardwright/checked.hpp>
#include <shardwright/expression.hpp>
#include <shardwright/text.hpp>

#include "regrouping.hpp"

namespace shardwright::huggingface {
namespace {

constexpr std::int64_t most_shards = 1 << 16;

/// A table of `fusions`, with one config's sizes.
struct Fusion {
  std::string whole;
  std::vector<std::string> parts;
  /// The parts' relative sizes. If there are none, the parts are as torch.chunk makes them.
  Shape shares;
  /// The same in releases, if those differ.
  Shape released;
  /// The number of heads in each of the first two parts, if the whole has their rotary pairs side by side.
  std::int64_t paired_heads = 0;
};

/// Nothing if the config lacks a size.
std::optional<Fusion> sized(const Data& table, const Data& config) {
  table.allow_only({"whole", "parts", "shards", "shares", "released", "paired_heads", "in_memory"});
  bool is_known = true;
  const auto size = [&](const Data& text) {
    const Data value = evaluate_text(text, [&](const std::string& key, bool optional) {
      const Data* found = &config;
      for (const std::string& word : split(key, '.')) found = &(*found)[word];
      if (optional || found->is_int()) return *found;
      is_known = false;
      return Data(1);
    });
    is_known = is_known && value.is_int() && value.as_int() > 0;
    return is_known ? value.as_int() : 1;
  };
  Fusion fusion{table.at("whole").as_text(), table["parts"].as_texts(), {}, {}};
  for (const Data& share : table["shares"].as_list()) fusion.shares.push_back(size(share));
  for (const Data& share : table["released"].as_list()) fusion.released.push_back(size(share));
  if (table.has("paired_heads")) fusion.paired_heads = size(table["paired_heads"]);
  const std::int64_t shards = table.has("shards") ? std::min(size(table["shards"]), most_shards) : 0;
  for (std::int64_t i = 0; i < shards; ++i) fusion.parts.push_back(fmt::format("{}.shard_{}", fusion.whole, i));
  return is_known && !fusion.parts.empty() ? std::optional(fusion) : std::nullopt;
}

/// Where each part starts, and the last ends. Empty if the rows cannot be shared so.
Shape bounds_of(const Shape& shares, std::size_t parts, std::int64_t rows) {
  const std::int64_t all = std::accumulate(shares.begin(), shares.end(), std::int64_t{0}, checked_add);
  if (!shares.empty() && (shares.size() != parts || rows % all != 0)) return {};
  const std::int64_t chunk = ceil_divide(rows, static_cast<std::int64_t>(parts));
  Shape bounds{0};
  for (std::size_t i = 0; i < parts; ++i) {
    if (bounds.back() == rows) return {};
    bounds.push_back(std::min(rows, bounds.back() + (shares.empty() ? chunk : rows / all * shares[i])));
  }
  return bounds;
}

/// One module's weight or bias, whole or in parts.
class Fused {
 public:
  /// `like` is the whole.
  Fused(const Fusion& fusion, std::string prefix, std::string leaf, const Composite& like)
      : fusion_(fusion),
        prefix_(std::move(prefix)),
        leaf_(std::move(leaf)),
        dtype_(like.dtype),
        shape_(like.shape),
        usual_(bounds_of(fusion.shares, fusion.parts.size(), shape_.front())),
        cuts_(usual_.begin(), usual_.end()) {
    if (fusion.released.empty()) return;
    // The logical tensors must each lie in one part, however the parts are cut.
    for (const std::int64_t bound : bounds_of(fusion.released, fusion.parts.size(), shape_.front()))
      cuts_.insert(bound);
  }

  const Shape& usual_bounds() const { return usual_; }

  bool can_cut_at(const Shape& bounds) const {
    return !usual_.empty() &&
           (fusion_.paired_heads == 0 || usual_[1] % checked_multiply(fusion_.paired_heads, 2) == 0) &&
           std::ranges::all_of(bounds, [&](std::int64_t bound) { return cuts_.contains(bound); });
  }

  Composite whole() const {
    Composite tensor = rows_of(fusion_.whole, {0, shape_.front()});
    for (std::size_t i = 0; i < std::min<std::size_t>(2, tensor.parts.size()) && fusion_.paired_heads > 0; ++i) {
      View& part = tensor.parts[i];
      const std::int64_t first = part.rows.front().stored;
      const std::int64_t half = part.shape.front() / fusion_.paired_heads / 2;
      part.rows.clear();
      for (std::int64_t row = 0; row < part.shape.front(); row += 2 * half)
        part.rows.insert(part.rows.end(), {{row, first + row, half, 2}, {row + half, first + row + 1, half, 2}});
    }
    return tensor;
  }

  Arrangement apart(const Shape& bounds) const {
    Arrangement tensors;
    for (std::size_t i = 0; i + 1 < bounds.size(); ++i)
      tensors.push_back(rows_of(fusion_.parts[i], {bounds[i], bounds[i + 1]}));
    return tensors;
  }

 private:
  Shape with_rows(std::int64_t rows) const {
    Shape shape = shape_;
    shape.front() = rows;
    return shape;
  }

  std::string logical_name(Range rows) const {
    const auto start = std::ranges::lower_bound(usual_, rows.begin);
    if (*start == rows.begin && start[1] == rows.end)
      return prefix_ + fusion_.parts[static_cast<std::size_t>(start - usual_.begin())] + leaf_;
    return fmt::format("{}{}{}[{}:{}]", prefix_, fusion_.whole, leaf_, rows.begin, rows.end);
  }

  Composite rows_of(const std::string& module, Range rows) const {
    Composite tensor{prefix_ + module + leaf_, dtype_, with_rows(rows.size()), {}};
    for (auto cut = cuts_.find(rows.begin); *cut < rows.end; ++cut) {
      const Range part{*cut, *std::next(cut)};
      tensor.parts.push_back(
          {logical_name(part), {}, {{0, part.begin - rows.begin, part.size()}}, with_rows(part.size())});
    }
    return tensor;
  }

  const Fusion& fusion_;
  std::string prefix_;
  std::string leaf_;
  DType dtype_;
  Shape shape_;
  Shape usual_;
  std::set<std::int64_t> cuts_;
};

class Fuser {
 public:
  Fuser(Arrangement& all, const Fusion& fusion, std::optional<bool> wants_whole)
      : all_(all), fusion_(fusion), wants_whole_(wants_whole) {
    for (std::size_t i = 0; i < all.size(); ++i) positions_[all[i].name] = i;
  }

  void run() {
    for (const char* leaf : {".weight", ".bias"}) {
      const std::string whole = '.' + fusion_.whole + leaf;
      const std::string first = '.' + fusion_.parts.front() + leaf;
      for (const auto& [name, position] : positions_) {
        if (name.ends_with(whole)) from_whole(name.substr(0, name.size() + 1 - whole.size()), leaf);
        if (name.ends_with(first)) from_parts(name.substr(0, name.size() + 1 - first.size()), leaf);
      }
    }
    regrouping_.apply(all_);
  }

 private:
  /// Null unless it is there, and in a module that is not quantised.
  Composite* plain(const std::string& module, const std::string& leaf) const {
    const auto found = positions_.find(module + leaf);
    if (found == positions_.end()) return nullptr;
    for (auto other = positions_.lower_bound(module + '.'); other != positions_.end(); ++other) {
      if (!other->first.starts_with(module + '.')) break;
      if (other->first != module + ".weight" && other->first != module + ".bias") return nullptr;
    }
    Composite& tensor = all_[found->second];
    return is_convertible(tensor.dtype) && !tensor.shape.empty() && count(tensor.shape) > 0 ? &tensor : nullptr;
  }

  void from_whole(const std::string& prefix, const std::string& leaf) {
    Composite* tensor = plain(prefix + fusion_.whole, leaf);
    const auto is_stored = [&](const std::string& part) { return positions_.contains(prefix + part + leaf); };
    if (tensor == nullptr || std::ranges::any_of(fusion_.parts, is_stored)) return;
    const Fused fused(fusion_, prefix, leaf, *tensor);
    if (!fused.can_cut_at({})) return;
    *tensor = fused.whole();
    if (wants_whole_ == false) regrouping_.replace({positions_.at(tensor->name)}, fused.apart(fused.usual_bounds()));
  }

  void from_parts(const std::string& prefix, const std::string& leaf) {
    if (positions_.contains(prefix + fusion_.whole + leaf)) return;
    std::vector<std::size_t> members;
    Shape bounds{0};
    Composite like;
    for (const std::string& part : fusion_.parts) {
      const Composite* tensor = plain(prefix + part, leaf);
      if (tensor == nullptr) return;
      if (members.empty()) like = *tensor;
      like.shape.front() = tensor->shape.front();
      if (tensor->dtype != like.dtype || tensor->shape != like.shape) return;
      members.push_back(positions_.at(tensor->name));
      bounds.push_back(checked_add(bounds.back(), tensor->shape.front()));
    }
    like.shape.front() = bounds.back();
    const Fused fused(fusion_, prefix, leaf, like);
    if (!fused.can_cut_at(bounds)) return;
    Arrangement parts = fused.apart(bounds);
    for (std::size_t i = 0; i < parts.size(); ++i) all_[members[i]] = std::move(parts[i]);
    if (wants_whole_ == true) regrouping_.replace(members, {fused.whole()});
  }

  Arrangement& all_;
  const Fusion& fusion_;
  std::optional<bool> wants_whole_;
  std::map<std::string, std::size_t> positions_;
  Regrouping regrouping_;
};

}  // namespace

void regroup_fused(Arrangement& all, const Data& fusion, const Data& config, Form form) {
  const std::optional<Fusion> known = sized(fusion, config);
  if (!known) return;
  std::optional<bool> wants_whole;
  if (form != Form::as_is) wants_whole = (form == Form::in_memory) == (fusion.at("in_memory").as_text() == "whole");
  Fuser(all, *known, wants_whole).run();
}

}  // namespace shardwright::huggingface
