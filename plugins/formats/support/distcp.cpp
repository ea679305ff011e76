#include "distcp.hpp"

#include <algorithm>
#include <cstring>
#include <shardwright/files.hpp>
#include <utility>

#include "job_label.hpp"
#include "listing.hpp"

namespace shardwright::distcp {
namespace {

constexpr std::string_view own_metadata_pattern = "__#.metadata";
constexpr std::size_t max_chunks_compared = 4096;
constexpr std::int64_t search_bytes = 4 << 20;
constexpr std::size_t chunks_at_once = 4096;
/// Several of these may be read at once.
constexpr std::int64_t small_metadata_bytes = 1 << 20;

class Reader {
 public:
  Reader(Gatherer& gatherer, const Select& select) : gatherer_(gatherer), select_(select) {}

  /// There is one file of metadata, or one from each rank.
  void read(const std::vector<std::pair<std::string, Shape>>& files) {
    const Location& folder = gatherer_.checkpoint().folder;
    std::vector<std::unique_ptr<Listing>> listings(files.size());
    std::vector<std::size_t> ends;
    side_by_side(folder, files.size(), [&](std::size_t f, const AwaitTurn& await_turn) {
      const Location path = folder / files[f].first;
      torch::reading(path, [&] {
        if (file_size(path) > small_metadata_bytes) await_turn();
        listings[f] = std::make_unique<Listing>(path, file_size(path));
        await_turn();
        choose_from(*listings[f]);
      });
      ends.push_back(chosen_.size());
    });
    for (std::size_t f = 0, number = 0; f < files.size(); ++f) {
      path_ = gatherer_.path_of(gatherer_.add_file(files[f].first).value());
      for (; number < ends[f]; ++number) torch::reading(path_, [&] { add_item(number); });
    }
  }

 private:
  /// The numbers of a chosen item and of one of its chunks.
  using ChunkNumber = std::pair<std::size_t, std::size_t>;

  struct Place {
    std::size_t file;
    Range bytes;
    const Excerpts* excerpts;
  };

  void choose_from(Listing& listing) {
    for (Listing::Item& item : listing.items()) {
      const Data& recorded = item.named->path;
      const bool is_nested = recorded.is_list() && dotted(recorded.as_list()) == *item.name;
      if (auto path = select_(*item.name, is_nested ? recorded.as_list() : StatePath(1, *item.name)))
        chosen_.emplace_back(&item, std::move(*path));
    }
  }

  void add_item(std::size_t number) {
    auto& [item, path] = chosen_[number];
    try {
      item->is_bytes ? add_bytes(number) : add_tensor(number);
    } catch (const Cancelled&) {
      throw;
    } catch (const Error& problem) {
      gatherer_.add_problem(path, problem.what());
    }
    // The pieces take the memory that this gives back.
    if (--item->named->items == 0) *item->named = {};
    *item = {};
    path = StatePath();
  }

  /// Fetches the archives' ends for that chunk and the next few thousand.
  void fetch_from(ChunkNumber first) {
    std::map<std::string, std::vector<Range>> by_file;
    auto& [number, chunk] = unfetched_ = first;
    for (std::size_t chunks = 0; number < chosen_.size() && chunks < chunks_at_once;) {
      const Listing::Item& item = *chosen_[number].first;
      if (chunk == item.chunks.size()) {
        unfetched_ = {number + 1, 0};
        continue;
      }
      const Listing::Place* place = item.named->place_of(*item.chunks[chunk++]);
      if (place == nullptr || !place->home->problem.empty()) continue;
      ++chunks;
      std::vector<Range>& ranges = by_file[place->home->file];
      if (place->offset < 0 || place->length < 0 || place->length > INT64_MAX - place->offset) continue;
      for (const Range end : zip::ends_of({place->offset, place->offset + place->length})) ranges.push_back(end);
    }
    fetch({by_file.begin(), by_file.end()});
  }

  void fetch(std::vector<std::pair<std::string, std::vector<Range>>> by_file) {
    const Location& folder = gatherer_.checkpoint().folder;
    excerpts_.clear();
    for (const auto& wanted : by_file) excerpts_.emplace(wanted.first, folder / wanted.first);
    side_by_side(folder, by_file.size(), [&](std::size_t f, const AwaitTurn& /*await_turn*/) {
      auto& [name, ranges] = by_file[f];
      try {
        if (!files_.contains(name)) ranges.push_back({0, job_label_bytes});
        require_inside_folder(name, path_);
        if (is_regular_file(folder / name)) excerpts_.at(name).fetch(std::move(ranges));
      } catch (const Cancelled&) {
        throw;
      } catch (const Error&) {
        return;  // Each of its chunks meets the same error.
      }
    });
  }

  /// Nothing if its file is absent.
  std::optional<Place> locate(ChunkNumber number) {
    if (number >= unfetched_) fetch_from(number);
    const Listing::Item& item = *chosen_[number.first].first;
    const Listing::Box& chunk = *item.chunks[number.second];
    const Listing::Place* place = item.named->place_of(chunk);
    if (place == nullptr)
      throw Error(path_.string() + " gives no file for its chunk at " + Data(*chunk.offsets).json());
    const auto& [name, problem] = *place->home;
    if (!problem.empty()) throw Error(problem);
    const Excerpts& excerpts = excerpts_.at(name);
    if (!files_.contains(name)) {
      require_inside_folder(name, path_);
      const auto numbers = numbers_in(name, "__#_#.distcp");
      files_[name] = gatherer_.add_file(name, numbers ? std::optional(numbers->front()) : std::nullopt);
      if (files_[name]) read_job(gatherer_.checkpoint().files[*files_[name]], excerpts);
    }
    const std::optional<std::size_t> file = files_[name];
    if (!file) return std::nullopt;
    if (place->offset < 0 || place->length < 0 ||
        place->length > gatherer_.checkpoint().files[*file].size_bytes - place->offset)
      throw Error(excerpts.path().string() + " is cut off (truncated): it ends before this chunk does");
    return Place{*file, {place->offset, place->offset + place->length}, &excerpts};
  }

  static void read_job(StoredFile& file, const Excerpts& excerpts) {
    if (file.size_bytes >= job_label_bytes) file.job = job_in_label(excerpts.read(0, job_label_bytes));
  }

  void add_bytes(std::size_t number) {
    const auto place = locate({number, 0});
    if (!place) return;
    const StatePath& path = chosen_[number].second;
    const Shape shape{place->bytes.size()};
    gatherer_.tensor(path, DType::u8, shape).pieces.push_back({whole(shape), place->file, place->bytes.begin});
    gatherer_.checkpoint().entries[dotted(path)] = {path, true};
    gatherer_.add_crcs(place->file, zip::records_in(*place->excerpts, place->bytes));
  }

  void add_tensor(std::size_t number) {
    const auto& [item, path] = chosen_[number];
    if (!item->dtype) throw Error(item->problem);
    StoredTensor& tensor = gatherer_.tensor(path, *item->dtype, item->shape);
    const std::size_t earlier = tensor.pieces.size();
    if (earlier == 0) tensor.pieces.reserve(item->chunks.size());
    for (std::size_t c = 0; c < item->chunks.size(); ++c) {
      const auto place = locate({number, c});
      if (!place) continue;
      const Listing::Box& chunk = *item->chunks[c];
      tensor.pieces.push_back(torch::reading(place->excerpts->path(), [&] { return piece_at(*place, chunk, tensor); }));
    }
    if (!item->problem.empty()) throw Error(item->problem);
    refuse_overlaps(tensor, earlier);
  }

  Piece piece_at(const Place& place, const Listing::Box& chunk, const StoredTensor& tensor) {
    const auto refusal = [&](const std::string& why) {
      return Error("its chunk at " + Data(*chunk.offsets).json() + " " + why);
    };
    if (chunk.region.empty()) chunk.region = box(*chunk.offsets, chunk.sizes);
    const auto is_within = [](const Ranges& ranges, std::int64_t size) { return ranges.back().end <= size; };
    if (!std::ranges::equal(*chunk.region, tensor.shape, is_within)) throw refusal("reaches outside the tensor");
    const torch::Archive archive(*place.excerpts, place.bytes);
    const torch::Tensor stored = archive.tensor(archive.root());
    if (stored.dtype != tensor.dtype || stored.shape != chunk.sizes)
      throw refusal("is not of the dtype and shape recorded for it");
    gatherer_.add_crcs(place.file, {stored.storage});
    return stored.piece(chunk.region, place.file);
  }

  /// Chunks that overlap without exceeding the tensor also leave a gap, which the host reports.
  void refuse_overlaps(const StoredTensor& tensor, std::size_t first) const {
    const std::vector<Piece>& pieces = tensor.pieces;
    std::int64_t room = count(tensor.shape);
    for (std::size_t p = first; p < pieces.size() && room >= 0; ++p) room -= count(pieces[p].region);
    if (room >= 0 && pieces.size() > 16) return;
    for (std::size_t a = first; a < std::min(pieces.size(), first + max_chunks_compared); ++a) {
      for (std::size_t b = first; b < a; ++b) {
        if (count(intersect(pieces[a].region, pieces[b].region)) == 0) continue;
        throw Error("its chunks in " + gatherer_.path_of(pieces[b].file).string() + " and " +
                    gatherer_.path_of(pieces[a].file).string() + " overlap");
      }
    }
  }

  Gatherer& gatherer_;
  const Select& select_;
  Location path_;
  std::vector<std::pair<Listing::Item*, StatePath>> chosen_;
  ChunkNumber unfetched_;
  std::map<std::string, Excerpts> excerpts_;
  std::map<std::string, std::optional<std::size_t>> files_;
};

}  // namespace

bool has_metadata(const Location& folder) {
  return is_regular_file(folder / metadata_name) || !numbered_files(folder, own_metadata_pattern).empty();
}

std::set<std::string_view> mentioned(const Location& folder, const std::vector<std::string_view>& words) {
  constexpr std::int64_t overlap_bytes = 256;
  std::set<std::string_view> found;
  const Location path = folder / metadata_name;
  const std::int64_t size = is_regular_file(path) ? file_size(path) : 0;
  bool is_in_items = false;
  for (std::int64_t at = 0; at < size; at += search_bytes) {
    const std::string text = read_bytes(path, at, std::min(size - at, search_bytes + overlap_bytes));
    const auto has = [&](std::string_view word) {
      return ::memmem(text.data(), text.size(), word.data(), word.size()) != nullptr;
    };
    for (const std::string_view word : words) {
      if (!found.contains(word) && has(word)) found.insert(word);
    }
    // The chunks' places follow the items, are most of the file, and only repeat their names.
    if (is_in_items && has("_StorageInfo")) break;
    is_in_items = at == 0 ? has("TensorStorageMetadata") && !has("_StorageInfo") : is_in_items;
  }
  return found;
}

void read(Gatherer& gatherer, const Select& select) {
  const Location folder = gatherer.checkpoint().folder;
  if (!has_metadata(folder)) {
    throw Error((folder / metadata_name).string() + " is missing",
                {.cause = "the save did not finish, or a copy left this hidden file behind",
                 .works = "an earlier step, or a copy of the folder itself rather than of *"});
  }
  auto files = numbered_files(folder, own_metadata_pattern);
  if (is_regular_file(folder / metadata_name)) files.assign(1, {metadata_name, {}});
  Reader(gatherer, select).read(files);
  // A tensor that is cut has its whole size recorded, and so shows a missing rank.
  const auto is_cut = [](const StoredTensor& tensor) {
    return !tensor.pieces.empty() && tensor.pieces.front().region != whole(tensor.shape);
  };
  if (files.front().first != metadata_name && std::ranges::none_of(gatherer.checkpoint().tensors, is_cut))
    gatherer.provenance().doubt = "each rank saved metadata of its own, and none says how many ranks there were";
}

}  // namespace shardwright::distcp
