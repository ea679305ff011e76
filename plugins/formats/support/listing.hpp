// What a DCP's .metadata says. Its pickle has thirty values for each chunk, so only what they mean is kept.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <unordered_map>

#include "gatherer.hpp"

namespace shardwright::distcp {

class Listing {
 public:
  /// Like chunks share one.
  struct Box {
    const Shape* offsets;
    Shape sizes;
    /// For its reader to fill in.
    mutable CopyOnWrite<Region> region{};

    bool operator<(const Box& other) const { return std::tie(offsets, sizes) < std::tie(other.offsets, other.sizes); }
  };

  /// A file's name, or why a chunk's place cannot be read.
  struct Home {
    std::string file;
    std::string problem{};

    auto operator<=>(const Home&) const = default;
  };

  struct Place {
    const Shape* offsets;
    const Home* home;
    std::int64_t offset;
    std::int64_t length;
  };

  /// All that is recorded under one name.
  struct Named {
    /// Null if it is only the name.
    Data path{};
    std::vector<Place> places{};
    std::size_t items = 0;

    /// Null if there is none.
    const Place* place_of(const Box& chunk) const;
  };

  struct Item {
    const std::string* name;
    Named* named;
    /// It has one chunk, with no dims.
    bool is_bytes = false;
    /// Not set if the problem lies in it or in the shape.
    std::optional<DType> dtype{};
    Shape shape{};
    std::vector<const Box*> chunks{};
    /// What is wrong after the last of the chunks.
    std::string problem{};
  };

  Listing(const Location& path, std::int64_t size_bytes);

  std::vector<Item>& items() { return items_; }

 private:
  void add(std::string_view table, const pickle::Value& key, const pickle::Value& value);
  void add_item(const pickle::Value& key, const pickle::Value& value);
  void add_path(const pickle::Value& key, const pickle::Value& value);
  void add_place(const pickle::Value& index, const pickle::Value& place);
  const Shape* shared(Shape offsets) { return &*offsets_.insert(std::move(offsets)).first; }

  std::vector<Item> items_;
  std::unordered_map<std::string, Named> by_name_;
  std::set<Shape> offsets_;
  std::set<Box> boxes_;
  std::set<Home> homes_;
};

}  // namespace shardwright::distcp
