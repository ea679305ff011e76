#include "diagnosis.hpp"

#include <fmt/format.h>

#include <array>
#include <bit>
#include <cmath>
#include <map>
#include <numeric>
#include <shardwright/text.hpp>
#include <shardwright/values.hpp>
#include <unordered_map>
#include <unordered_set>
#include <utility>

namespace shardwright::huggingface {
namespace {

/// Of rows, and of columns. It bounds the memory.
constexpr std::int64_t max_lines = 1 << 19;
constexpr std::int64_t max_head_size = 1024;
/// A pass may end at any band, so none is fetched ahead, and each must be worth a round trip.
constexpr std::int64_t diagnosed_band_bytes = 4 << 20;
/// Swapped halves look the same whether they were two ranks or two parts, so only the name can tell.
constexpr std::array fused_words{"qkv", "key_value", "gate_up", "c_attn", "fc1", "w13", "in_proj"};

using Prints = std::vector<std::uint64_t>;

bool is_numeric(DType dtype) { return bits_of(dtype) >= 8 && dtype != DType::c64; }

/// A band's elements as f32, rounded to `coarsest` if that is a narrower float.
std::vector<float> values_of(const StateDict::Tensor& side, const Region& band, DType coarsest) {
  DType dtype = side.dtype;
  std::vector<float> values(static_cast<std::size_t>(count(band)));
  std::vector<std::byte> bytes(static_cast<std::size_t>(bytes_of(dtype, count(band))));
  side.source->read(band, bytes);
  if (!is_convertible(dtype)) {
    for (std::size_t i = 0; i < values.size(); ++i)
      values[i] = float(number_at(dtype, bytes.data(), std::int64_t(i)).value_or(0));
    return values;
  }
  if (dtype != coarsest && is_convertible(coarsest) && coarsest != DType::f32) {
    std::vector<std::byte> rounded(static_cast<std::size_t>(bytes_of(coarsest, count(band))));
    convert(dtype, bytes, coarsest, rounded);
    dtype = coarsest;
    bytes = std::move(rounded);
  }
  const std::span<std::byte> out = std::as_writable_bytes(std::span(values));
  dtype == DType::f32 ? void(std::ranges::copy(bytes, out.begin())) : void(convert(dtype, bytes, DType::f32, out));
  return values;
}

DType coarsest_of(const Mismatch& mismatch) {
  const DType ours = mismatch.ours.dtype;
  return ours == DType::f32 || mismatch.theirs.dtype == DType::bf16 ? mismatch.theirs.dtype : ours;
}

/// Whether `agree(a, b)` holds for every pair of elements within `shape`.
template <class Agree>
bool all_pairs(const Mismatch& mismatch, const Shape& shape, DType coarsest, Work& work, Agree agree) {
  const Bands bands(shape, DType::f32, diagnosed_band_bytes);
  for (std::int64_t b = 0; b < bands.size(); ++b) {
    work.advance(0);
    if (!std::ranges::equal(values_of(mismatch.ours, bands[b], coarsest),
                            values_of(mismatch.theirs, bands[b], coarsest), agree))
      return false;
  }
  return true;
}

bool same_number(float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); }

std::string rounding(const Mismatch& mismatch, Work& work) {
  const DType own = coarsest_of(mismatch);
  if (!is_convertible(own)) return {};
  // Either side may have been through a narrower type, and then both round to the same in it.
  for (const DType narrow : {DType::f16, DType::bf16}) {
    const auto is_its_own_rounding = [&](const StateDict::Tensor& side) {
      const Bands bands(side.shape, DType::f32, diagnosed_band_bytes);
      for (std::int64_t b = 0; b < bands.size(); ++b) {
        if (!std::ranges::equal(values_of(side, bands[b], narrow), values_of(side, bands[b], DType::f32), same_number))
          return false;
      }
      return true;
    };
    if (all_pairs(mismatch, mismatch.ours.shape, narrow, work, same_number) &&
        (is_its_own_rounding(mismatch.ours) || is_its_own_rounding(mismatch.theirs)))
      return fmt::format("rounding only (to {})", lower(name_of(narrow)));
  }
  const float step = own == DType::f32 ? 0x1p-23F : own == DType::f16 ? 0x1p-10F : 0x1p-7F;
  const auto is_close = [&](float a, float b) {
    return same_number(a, b) ||
           (std::isfinite(a - b) && std::fabs(a - b) <= step * std::max(std::fabs(a), std::fabs(b)));
  };
  return all_pairs(mismatch, mismatch.ours.shape, DType::f32, work, is_close)
             ? fmt::format("rounding only (in the last place of {})", lower(name_of(own)))
             : "";
}

std::string padding(const Mismatch& mismatch, Work& work) {
  const Shape& ours = mismatch.ours.shape;
  const Shape& theirs = mismatch.theirs.shape;
  if (ours.size() != theirs.size()) return {};
  Shape common = ours;
  for (std::size_t d = 0; d < ours.size(); ++d) common[d] = std::min(ours[d], theirs[d]);
  if ((common != ours && common != theirs) || !all_pairs(mismatch, common, coarsest_of(mismatch), work, same_number))
    return {};
  return fmt::format("padding (the first {} are equal)", bracketed(common));
}

/// All dims but the last count as rows. A row and a column with the same elements have the same print.
struct Lines {
  Prints rows;
  Prints columns;
};

std::uint64_t mixed(float value, std::int64_t position) {
  std::uint64_t bits = (std::uint64_t(position) << 32 | std::bit_cast<std::uint32_t>(value)) * 0x9E3779B97F4A7C15U;
  bits = (bits ^ bits >> 31) * 0xBF58476D1CE4E5B9U;
  return bits ^ bits >> 29;
}

Lines lines_of(const StateDict::Tensor& side, DType coarsest, Work& work) {
  const Shape& shape = side.shape;
  const std::int64_t width = shape.size() < 2 ? 1 : shape.back();
  if (count(shape) == 0 || width > max_lines || count(shape) / width > max_lines) return {};
  Lines lines{Prints(count(shape) / width), Prints(width)};
  const Bands bands(shape, DType::f32, diagnosed_band_bytes);
  std::int64_t row = 0;
  std::int64_t column = 0;
  for (std::int64_t b = 0; b < bands.size(); ++b) {
    work.advance(0);
    for (const float value : values_of(side, bands[b], coarsest)) {
      lines.rows[row] += mixed(value, column);
      lines.columns[column] += mixed(value, row);
      if (++column < width) continue;
      column = 0;
      ++row;
    }
  }
  return lines;
}

std::string rotary_order(const Prints& ours, const Prints& theirs) {
  const std::int64_t size = std::ssize(ours);
  for (std::int64_t head = 4; head <= std::min(size, max_head_size); head += 2) {
    const auto is_permuted = [&](const Prints& halves, const Prints& pairs) {
      for (std::int64_t i = 0; i < size; ++i) {
        const std::int64_t j = i % head;
        if (halves[i] != pairs[i - j + j % (head / 2) * 2 + j / (head / 2)]) return false;
      }
      return true;
    };
    if (size % head == 0 && (is_permuted(ours, theirs) || is_permuted(theirs, ours)))
      return fmt::format("rotary order (in heads of {}, one has pairs side by side and the other in two halves)", head);
  }
  return {};
}

/// The longest stretches of our lines that are stretches of theirs, as where each starts there and its length.
/// Nothing unless the lines are the same in another order.
std::vector<Range> stretches_in(const Prints& ours, const Prints& theirs) {
  std::unordered_multimap<std::uint64_t, std::int64_t> places;
  for (std::size_t i = theirs.size(); i-- > 0;) places.emplace(theirs[i], i);
  std::vector<bool> used(theirs.size());
  std::vector<Range> stretches;
  for (const std::uint64_t print : ours) {
    const std::int64_t next = stretches.empty() ? std::ssize(theirs) : stretches.back().end;
    if (next < std::ssize(theirs) && !used[next] && theirs[next] == print) {
      used[stretches.back().end++] = true;
      continue;
    }
    auto place = places.find(print);
    while (place != places.end() && used[place->second]) {
      places.erase(place);
      place = places.find(print);
    }
    if (place == places.end()) return {};
    used[place->second] = true;
    stretches.push_back({place->second, place->second + 1});
  }
  return stretches;
}

std::string reordering(const std::string& name, const Prints& ours, const Prints& theirs, std::string_view lines) {
  if (ours.size() != theirs.size() || ours == theirs) return {};
  const std::vector<Range> stretches = stretches_in(ours, theirs);
  if (stretches.empty()) return {};
  std::int64_t block = 0;
  for (const Range& stretch : stretches) block = std::gcd(block, stretch.size());
  const bool is_fused =
      std::ranges::any_of(fused_words, [&](const char* word) { return name.find(word) != std::string::npos; });
  if (std::string cause = rotary_order(ours, theirs); !cause.empty()) return cause;
  Shape order;
  for (const Range& stretch : stretches) {
    for (std::int64_t start = stretch.begin; start < stretch.end && order.size() <= 16; start += block)
      order.push_back(start / block);
  }
  const std::string detail = fmt::format("the same {}, moved in blocks of {}{}", lines, block,
                                         order.size() <= 16 ? ": " + bracketed(order) : "");
  if (is_fused) return fmt::format("fused parts in another order ({})", detail);
  // Lines that are shuffled one by one are no ranks' shards.
  return block == 1 && order.size() > 16 ? fmt::format("the same {} in another order", lines)
                                         : fmt::format("ranks out of order ({})", detail);
}

/// Such as model.layers.0.self_attn for its q_proj.weight.
std::string module_above(const std::string& name) {
  const std::string module = name.substr(0, name.rfind('.') == std::string::npos ? 0 : name.rfind('.'));
  return module.substr(0, module.rfind('.') == std::string::npos ? 0 : module.rfind('.'));
}

void diagnose_module(const std::vector<Mismatch>& mismatches, const std::vector<std::size_t>& members, Work& work,
                     std::vector<std::string>& causes) {
  std::map<std::size_t, Prints> unexplained;
  std::unordered_set<std::uint64_t> their_rows;
  for (const std::size_t m : members) {
    const Mismatch& mismatch = mismatches[m];
    const StateDict::Tensor& tensor = mismatch.ours;
    std::string& cause = causes[m];
    if (!is_numeric(tensor.dtype) || !is_numeric(mismatch.theirs.dtype)) continue;
    cause = tensor.shape == mismatch.theirs.shape ? rounding(mismatch, work) : padding(mismatch, work);
    if (!cause.empty()) continue;
    Lines ours = lines_of(mismatch.ours, coarsest_of(mismatch), work);
    const Lines theirs = lines_of(mismatch.theirs, coarsest_of(mismatch), work);
    if (ours.rows.empty() || theirs.rows.empty()) continue;
    if (tensor.shape.size() == 2 && ours.rows == theirs.columns) cause = "transposed";
    if (tensor.shape != mismatch.theirs.shape || !cause.empty()) continue;
    cause = reordering(tensor.name, ours.rows, theirs.rows, "rows");
    if (cause.empty()) cause = reordering(tensor.name, ours.columns, theirs.columns, "columns");
    if (!cause.empty() || std::ssize(their_rows) > max_lines) continue;
    their_rows.insert(theirs.rows.begin(), theirs.rows.end());
    unexplained[m] = std::move(ours.rows);
  }
  for (const auto& [m, rows] : unexplained) {
    if (unexplained.size() > 1 &&
        std::ranges::all_of(rows, [&](std::uint64_t row) { return their_rows.contains(row); }))
      causes[m] = "fused parts in another order (it has rows of its neighbours)";
  }
}

}  // namespace

std::vector<std::string> likely_causes(const std::vector<Mismatch>& mismatches, Work& work) {
  std::map<std::string, std::vector<std::size_t>> by_module;
  for (std::size_t m = 0; m < mismatches.size(); ++m) by_module[module_above(mismatches[m].ours.name)].push_back(m);
  const std::vector<std::pair<std::string, std::vector<std::size_t>>> modules(by_module.begin(), by_module.end());
  std::vector<std::string> causes(mismatches.size());
  parallel_for(modules.size(), work.threads(), [&](std::size_t item, std::size_t /*thread*/) {
    diagnose_module(mismatches, modules[item].second, work, causes);
  });
  return causes;
}

}  // namespace shardwright::huggingface
