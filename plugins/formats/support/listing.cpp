#include "listing.hpp"

#include <algorithm>

namespace shardwright::distcp {
namespace {

constexpr std::string_view items_table = "state_dict_metadata";
constexpr std::string_view paths_table = "planner_data";
constexpr std::string_view places_table = "storage_data";

}  // namespace

const Listing::Place* Listing::Named::place_of(const Box& chunk) const {
  // As in a dict, the last one counts.
  const auto after = std::ranges::upper_bound(places, chunk.offsets, {}, &Place::offsets);
  return after != places.begin() && (after - 1)->offsets == chunk.offsets ? &*(after - 1) : nullptr;
}

Listing::Listing(const Location& path, std::int64_t size_bytes) {
  const pickle::Sieve sieve{.tables = {items_table, paths_table, places_table},
                            .classes = {"TensorStorageMetadata", "_StorageInfo"},
                            .take = [this](auto&&... entry) { add(entry...); }};
  const pickle::Document document(Excerpts(path), {0, size_bytes}, &sieve);
  // A pickler that nests its values otherwise gets them past the sieve.
  const pickle::Value& root = document.root();
  for (const auto& [index, place] : root[places_table].entries()) add_place(*index, *place);
  if (root[paths_table].is_mapping()) {
    for (const auto& [name, steps] : root[paths_table].entries()) add_path(*name, *steps);
  }
  for (const auto& [name, item] : root.at(items_table).entries()) add_item(*name, *item);
  for (auto& entry : by_name_) std::ranges::stable_sort(entry.second.places, {}, &Place::offsets);
}

void Listing::add(std::string_view table, const pickle::Value& key, const pickle::Value& value) {
  if (table == items_table) return add_item(key, value);
  table == paths_table ? add_path(key, value) : add_place(key, value);
}

void Listing::add_item(const pickle::Value& key, const pickle::Value& value) {
  auto& [name, named] = *by_name_.try_emplace(key.as_text()).first;
  ++named.items;
  Item& item = items_.emplace_back(Item{&name, &named, value.name() == "BytesStorageMetadata"});
  if (item.is_bytes) return item.chunks.push_back(&*boxes_.insert({shared({}), {}}).first);
  try {
    const pickle::Value& properties = value.at("properties");
    const bool is_tuple = properties.state != nullptr && properties.state->kind == pickle::Value::Kind::tuple;
    item.shape = value.at("size").as_sizes();
    item.dtype = torch::dtype_from(is_tuple ? properties.state->item(0) : properties.at("dtype"));
    for (const pickle::Value* chunk : value.at("chunks").items) {
      Box box{shared(chunk->at("offsets").as_sizes()), chunk->at("sizes").as_sizes()};
      if (count(box.sizes) > 0) item.chunks.push_back(&*boxes_.insert(std::move(box)).first);
    }
  } catch (const Error& problem) {
    item.problem = problem.what();
  }
}

void Listing::add_path(const pickle::Value& key, const pickle::Value& value) {
  Data path = pickle::to_data(value);
  by_name_[std::string(key.text)].path = path == Data(StatePath(1, key.text)) ? Data() : std::move(path);
}

void Listing::add_place(const pickle::Value& index, const pickle::Value& place) {
  const pickle::Value& offsets = index["offset"];
  Place& added = by_name_[index.at("fqn").as_text()].places.emplace_back(
      Place{shared(offsets.is_none() ? Shape{} : offsets.as_sizes()), nullptr, 0, 0});
  Home home;
  try {
    home.file = place.at("relative_path").as_text();
    if (!place["transform_descriptors"].items.empty())
      throw Error(home.file + " is compressed or otherwise transformed", {.works = "save it without extensions"});
    added.offset = place.at("offset").as_int();
    added.length = place.at("length").as_int();
  } catch (const Error& problem) {
    home.problem = problem.what();
  }
  added.home = &*homes_.insert(std::move(home)).first;
}

}  // namespace shardwright::distcp
