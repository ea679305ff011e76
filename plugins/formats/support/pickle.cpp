#include "pickle.hpp"

#include <algorithm>
#include <bit>
#include <shardwright/error.hpp>

namespace shardwright::pickle {
namespace {

using Kind = Value::Kind;

constexpr int max_depth_of_data = 6;
constexpr std::size_t max_items_of_data = 200'000;

[[noreturn]] void unexpected(const std::string& wanted) { throw Error("its pickle lacks " + wanted); }

/// An object's state is a dict, or a pair of a dict and the values of its slots.
const Value* attribute(const Value& object, std::string_view key) {
  if (object.state == nullptr) return nullptr;
  const std::vector<const Value*> own{object.state};
  for (const Value* part : object.state->kind == Kind::tuple ? object.state->items : own) {
    if (part->kind == Kind::dict && !(*part)[key].is_none()) return &(*part)[key];
  }
  return nullptr;
}

Data to_data(const Value& value, int depth, std::size_t& budget) {
  if (depth > max_depth_of_data || budget == 0) return {};
  budget -= std::min(budget, 1 + value.text.size() / 64);
  const auto below = [&](const Value* item) { return to_data(*item, depth + 1, budget); };
  if (value.is_mapping()) {
    Data::Table table;
    for (std::size_t i = 0; i + 1 < value.items.size() && budget > 0; i += 2) {
      const Data key = below(value.items[i]);
      if (key.is_text()) table.emplace_back(key.as_text(), below(value.items[i + 1]));
    }
    return table;
  }
  switch (value.kind) {
    case Kind::none:
      return {};
    case Kind::boolean:
      return value.number != 0;
    case Kind::integer:
      return value.number;
    case Kind::real:
      return std::bit_cast<double>(value.number);
    case Kind::text:
      return value.text;
    case Kind::tuple:
    case Kind::list: {
      Data::List list;
      for (std::size_t i = 0; i < value.items.size() && budget > 0; ++i) list.push_back(below(value.items[i]));
      return list;
    }
    default:
      return value.name().ends_with("Namespace") && value.state != nullptr ? below(value.state) : Data(value.name());
  }
}

}  // namespace

bool Value::is_mapping() const {
  return kind == Kind::dict || (kind == Kind::object && !is_sequence && (!items.empty() || name() == "OrderedDict"));
}

std::string_view Value::name() const {
  const Value* global = kind == Kind::object ? callee : this;
  return global->kind == Kind::global ? global->text.substr(global->text.find('\n') + 1) : std::string_view();
}

const Value& Value::operator[](std::string_view key) const {
  static const Value none;
  for (std::size_t i = is_mapping() ? items.size() : 0; i >= 2; i -= 2) {
    if (items[i - 2]->kind == Kind::text && items[i - 2]->text == key) return *items[i - 1];
  }
  const Value* found = kind == Kind::object ? attribute(*this, key) : nullptr;
  return found != nullptr ? *found : none;
}

const Value& Value::at(std::string_view key) const {
  const Value& found = (*this)[key];
  if (found.is_none()) unexpected("`" + std::string(key) + "`");
  return found;
}

const Value& Value::item(std::size_t position) const {
  if ((kind != Kind::tuple && kind != Kind::list) || position >= items.size())
    unexpected("a sequence of " + std::to_string(position + 1) + " or more items");
  return *items[position];
}

const Value& Value::argument(std::size_t position) const {
  if (arguments == nullptr) unexpected("an object's arguments");
  return arguments->item(position);
}

std::int64_t Value::as_int() const {
  if (kind != Kind::integer) unexpected("an integer of 64 bits where one belongs");
  return number;
}

std::string Value::as_text() const {
  if (kind != Kind::text) unexpected("text where it belongs");
  return std::string(text);
}

Shape Value::as_sizes() const {
  const Value& sizes = kind == Kind::object && name() == "Size" ? argument(0) : *this;
  if ((sizes.kind != Kind::tuple && sizes.kind != Kind::list) || std::ssize(sizes.items) > max_dims)
    unexpected("a shape of up to " + std::to_string(max_dims) + " dims where one belongs");
  Shape shape;
  for (const Value* size : sizes.items) {
    if (size->as_int() < 0) throw Error("its pickle has a negative size");
    shape.push_back(size->number);
  }
  return shape;
}

std::vector<std::pair<const Value*, const Value*>> Value::entries() const {
  if (!is_mapping() && !is_none()) unexpected("a dict where one belongs");
  std::vector<std::pair<const Value*, const Value*>> pairs;
  for (std::size_t i = 0; i + 1 < items.size(); i += 2) pairs.emplace_back(items[i], items[i + 1]);
  return pairs;
}

Data to_data(const Value& value) {
  std::size_t budget = max_items_of_data;
  return to_data(value, 0, budget);
}

}  // namespace shardwright::pickle
