#include "checkpoint/native/rank_header.hpp"

#include <fmt/format.h>

#include <bit>
#include <map>
#include <shardwright/checked.hpp>
#include <shardwright/finder.hpp>
#include <shardwright/spec_data.hpp>
#include <shardwright/storage.hpp>

#include "base/file.hpp"
#include "checkpoint/json_scanner.hpp"
#include "checkpoint/native/manifest.hpp"
#include "plan/load.hpp"
#include "transfer/checksum.hpp"

namespace shardwright {
namespace {

// Metadata can only be text, so the boxes and the shards are JSON inside a JSON string.
constexpr std::string_view before_seal = R"({"checksum":")";
constexpr std::string_view before_boxes = R"(","format":"pt","DCP_VERSION":"1.0","DCP_SHARDING_INFO":"{)";
constexpr std::string_view inner_quote = R"(\")";
constexpr std::string_view before_offsets = R"(\":{\"saved_offsets\":[)";
constexpr std::string_view before_ranges = R"(\":{\"ranges\":)";
constexpr std::string_view before_checksum = R"(\"checksum\":\")";
constexpr std::string_view after_checksum = R"(\"})";
constexpr std::string_view after_shards = R"(}}"})";
constexpr std::size_t seal_at = safetensors::opening.size() + before_seal.size();

std::string before_shards(std::uint64_t job, std::int64_t rank) {
  return fmt::format(R"(","shardwright":"{{\"job\":\"{}\",\"rank\":{},\"shards\":{{)", to_hex(job), rank);
}

/// What follows the name. Nothing for a piece that is no box.
void write_box(const safetensors::Slot& slot, JsonText& text) {
  if (!is_box(*slot.piece)) return;
  const Region& region = slot.piece->region;
  text << before_offsets;
  // An empty piece goes past the end, where it hides no other.
  for (std::size_t d = 0; d < region.size(); ++d)
    text.next() << (region[d].empty() ? slot.tensor->shape[d] : region[d].front().begin);
  text << "]}";
}

/// What lies between the name and the checksum.
void write_ranges(const safetensors::Slot& slot, JsonText& text) {
  text << before_ranges << "[";
  for (const Ranges& ranges : slot.piece->region) {
    text.next() << "[";
    for (const Range& range : ranges) text.next() << "[" << range.begin << "," << range.end << "]";
    text << "]";
  }
  text << "]," << before_checksum;
}

}  // namespace

bool is_box(const Piece& piece) {
  return std::ranges::all_of(piece.region, [](const Ranges& ranges) { return ranges.size() <= 1; });
}

std::int64_t write_rank_header(std::uint64_t job, std::int64_t rank, const safetensors::Slots& slots,
                               safetensors::HeaderText& header) {
  JsonText& text = header.metadata();
  text << before_seal << unsealed << before_boxes;
  header.for_each(slots, 2, write_box,
                  [&](std::string_view name, std::string_view box, const safetensors::Slot& /*slot*/) {
                    if (!box.empty()) (text.next() << inner_quote).add_name(name) << box;
                  });
  text << "}" << before_shards(job, rank);
  header.for_each(slots, 2, write_ranges,
                  [&](std::string_view name, std::string_view ranges, const safetensors::Slot& slot) {
                    (text.next() << inner_quote).add_name(name) << ranges << HexDigits(slot.checksum) << after_checksum;
                  });
  text << after_shards;
  return header.finish(slots, seal_at);
}

/// Goes through a header as write_rank_header() gives it, and holds only a little of it at a time.
class RankReader::Scan {
 public:
  Scan(const RankReader& reader, const ReadableFile& file, std::int64_t json_bytes)
      : reader_(reader), file_(file), json_bytes_(json_bytes), checksum_(json_bytes) {}

  Rank run(std::int64_t rank) && {
    // The first bytes to be added at a place are those that count.
    checksum_.add(seal_at, bytes_in(unsealed));
    const std::uint64_t seal = hex_in(ahead().expect(safetensors::opening).expect(before_seal));
    text_.expect(before_boxes).plain();
    while (ahead().take(inner_quote)) {
      text_.plain();
      text_.expect(before_offsets).plain();
    }
    text_.expect(before_shards(reader_.job_, rank));
    is_met_.resize(reader_.groups_.size());
    while (!ahead().take(after_shards)) add_shard();
    found_.file_bytes = safetensors::length_bytes + json_bytes_;
    for (Shard& shard : found_.shards) place(shard);
    text_.expect("}");
    while (!ahead().rest().empty()) text_.expect(" ").skip_spaces();
    JsonScanner::require(seal == checksum_.value() && found_.file_bytes == file_.size());
    return std::move(found_);
  }

 private:
  /// What like tensors share on this rank.
  struct Like {
    std::string ranges;
    CopyOnWrite<Region> region;
    std::string entry;
    std::int64_t size_bytes = 0;
  };

  static constexpr std::int64_t window_bytes = 1 << 20;
  static constexpr std::size_t longest_entry_bytes = 64 << 10;

  static std::uint64_t hex_in(JsonScanner& text) {
    const std::string_view digits = text.next(unsealed.size());
    std::uint64_t value = 0;
    std::from_chars(digits.begin(), digits.end(), value, 16);
    JsonScanner::require(digits == HexDigits(value));
    return value;
  }

  /// The scanner, with at least one more entry in sight.
  JsonScanner& ahead() {
    const std::size_t left = text_.rest().size();
    if (left >= longest_entry_bytes || fetched_bytes_ == json_bytes_) return text_;
    const std::int64_t size = std::min(window_bytes, json_bytes_ - fetched_bytes_);
    window_.erase(0, window_.size() - left);
    window_.resize(left + static_cast<std::size_t>(size));
    const std::span<std::byte> fresh = std::as_writable_bytes(std::span(window_).subspan(left));
    file_.read(safetensors::length_bytes + fetched_bytes_, fresh);
    checksum_.add(fetched_bytes_, fresh);
    fetched_bytes_ += size;
    return text_ = JsonScanner(window_);
  }

  std::size_t number_of(std::string_view name) const {
    const std::vector<PlannedTensor>& tensors = reader_.plan_.tensors;
    const std::size_t next = found_.shards.empty() ? 0 : found_.shards.back().tensor + 1;
    if (next < tensors.size() && tensors[next].name == name) return next;
    const auto number = reader_.numbers_.find(name);
    JsonScanner::require(number != reader_.numbers_.end());
    return number->second;
  }

  const Like& like_of(std::size_t t, std::string_view ranges) {
    Like& like = likes_[reader_.groups_[t]];
    if (like.ranges.empty()) {
      const PlannedTensor& tensor = reader_.plan_.tensors[t];
      JsonScanner::require(ranges.ends_with("],") && std::ranges::all_of(ranges, is_plain));
      like = JsonScanner::with_parsed(ranges.substr(0, ranges.size() - 1), [&](const Data& data) {
        const Region region = region_from(data, tensor.shape);
        JsonText entry;
        safetensors::write_dtype_and_shape(tensor.dtype, region, entry);
        return Like{std::string(ranges), region, std::string(entry.text()), bytes_of(tensor.dtype, count(region))};
      });
    }
    JsonScanner::require(like.ranges == ranges);
    return like;
  }

  void add_shard() {
    if (!found_.shards.empty()) text_.expect(",");
    const std::string_view name = text_.expect(inner_quote).plain();
    const std::size_t t = number_of(name);
    JsonScanner::require(!is_met_[t] && name != safetensors::metadata_key);
    is_met_[t] = true;
    const Like& like = like_of(t, text_.expect(before_ranges).until('\\'));
    found_.shards.push_back({t, like.region, 0, hex_in(text_.expect(before_checksum))});
    text_.expect(after_checksum);
  }

  void place(Shard& shard) {
    const Like& like = likes_.at(reader_.groups_[shard.tensor]);
    const std::int64_t begin = found_.file_bytes - safetensors::length_bytes - json_bytes_;
    ahead().expect(",\"").expect(reader_.plan_.tensors[shard.tensor].name).expect(like.entry);
    JsonScanner::require(text_.number() == begin && text_.expect(",").number() - begin == like.size_bytes &&
                         like.size_bytes <= INT64_MAX - found_.file_bytes);
    text_.expect("]}");
    shard.offset_bytes = std::exchange(found_.file_bytes, found_.file_bytes + like.size_bytes);
  }

  const RankReader& reader_;
  const ReadableFile& file_;
  std::int64_t json_bytes_;
  std::int64_t fetched_bytes_ = 0;
  Checksum checksum_;
  std::string window_;
  JsonScanner text_;
  std::unordered_map<std::size_t, Like> likes_;
  std::vector<bool> is_met_;
  Rank found_;
};

RankReader::RankReader(const Plan& plan, std::uint64_t job) : plan_(plan), job_(job), groups_(plan.tensors.size()) {
  numbers_.reserve(plan.tensors.size());
  for (std::size_t t = 0; t < plan.tensors.size(); ++t) numbers_.emplace(plan.tensors[t].name, t);
  const Alike alike = alike_tensors(plan);
  for (std::size_t group = 0; group < alike.size(); ++group) {
    for (const std::size_t t : alike[group]) groups_[t] = group;
  }
}

RankReader::Rank RankReader::read(const Location& path, std::int64_t rank, const AwaitTurn& await_turn) const {
  std::optional<Rank> scanned = JsonScanner::if_usual([&] {
    const auto file = open_file(path);
    const std::int64_t json_bytes = safetensors::read_length(path, *file);
    JsonScanner::require(std::cmp_greater(json_bytes, seal_at + unsealed.size()));
    return Scan(*this, *file, json_bytes).run(rank);
  });
  if (scanned) return std::move(*scanned);
  await_turn();
  return parse(path, rank);
}

RankReader::Rank RankReader::parse(const Location& path, std::int64_t rank) const {
  const safetensors::Header header = safetensors::read_header(path);
  Rank found{{}, header.file_bytes};
  try {
    if (!is_sealed(header.text)) throw Error("its header's checksum fails, so it changed after it was written");
    const Data own = parse_json(header.metadata.at("shardwright").as_text(), "its metadata");
    if (from_hex(own.at("job")) != job_) {
      throw Error(fmt::format("another job wrote it: it has job id {}, and {} has {}", own.text("job"), manifest_name,
                              to_hex(job_)));
    }
    if (own.at("rank").as_int() != rank)
      throw Error(fmt::format("it holds rank {}, not rank {}", own["rank"].as_int(), rank));
    std::map<std::string_view, const Data*> by_name;
    for (const auto& [name, shard] : own.at("shards").as_table()) by_name[name] = &shard;
    for (const safetensors::Entry& entry : header.entries) {
      if (!numbers_.contains(entry.name) || !by_name.contains(entry.name))
        throw Error(fmt::format("the manifest or the header does not describe {}", entry.name));
      const std::size_t t = numbers_.at(entry.name);
      const Data& shard = *by_name.at(entry.name);
      Region region = region_from(shard.at("ranges"), plan_.tensors[t].shape);
      if (entry.dtype != plan_.tensors[t].dtype || entry.shape != shape_of(region))
        throw Error(fmt::format("{} is not of the dtype and shape recorded for it", entry.name));
      found.shards.push_back({t, std::move(region), entry.offset_bytes, from_hex(shard.at("checksum"))});
    }
  } catch (const Error& problem) {
    throw Error(fmt::format("cannot read {}", path.string()),
                {.cause = problem.what(), .works = "copy or write the file again"});
  }
  return found;
}

}  // namespace shardwright
