#include "pickle.hpp"

#include <algorithm>
#include <bit>
#include <shardwright/error.hpp>

namespace shardwright::pickle {
namespace {

using Kind = Value::Kind;

constexpr std::size_t max_dims = 32;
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
  if ((sizes.kind != Kind::tuple && sizes.kind != Kind::list) || sizes.items.size() > max_dims)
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

/// Protocols 2 to 5. Each opcode uses up a byte and makes at most one value, so the work is linear in the input.
class Document::Machine {
 public:
  explicit Machine(Document& document) : document_(document), rest_(document.bytes_) {}

  const Value* run() {
    for (char opcode = take(1)[0]; opcode != '.'; opcode = take(1)[0]) {
      if (!push_scalar(opcode) && !build_container(opcode) && !build_object(opcode) && !keep_books(opcode))
        fail("opcode " + std::to_string(static_cast<unsigned char>(opcode)) + " is not of pickle protocols 2 to 5");
    }
    return pop();
  }

 private:
  bool push_scalar(char opcode) {
    switch (opcode) {
      case 'N':  // NONE
        return push(Value{});
      case '\x88':  // NEWTRUE
      case '\x89':  // NEWFALSE
        return push({.kind = Kind::boolean, .number = opcode == '\x88' ? 1 : 0});
      case 'K':  // BININT1
      case 'M':  // BININT2
        return push({.kind = Kind::integer, .number = static_cast<std::int64_t>(little(opcode == 'K' ? 1 : 2))});
      case 'J':  // BININT
        return push_integer(take(4));
      case '\x8a':  // LONG1
      case '\x8b':  // LONG4
        return push_integer(take(little(opcode == '\x8a' ? 1 : 4)));
      case 'G':  // BINFLOAT
        return push({.kind = Kind::real, .number = static_cast<std::int64_t>(__builtin_bswap64(little(8)))});
      case '\x8c':  // SHORT_BINUNICODE
      case 'U':     // SHORT_BINSTRING
        return push_counted(Kind::text, 1);
      case 'X':  // BINUNICODE
      case 'T':  // BINSTRING
        return push_counted(Kind::text, 4);
      case '\x8d':  // BINUNICODE8
        return push_counted(Kind::text, 8);
      case 'C':  // SHORT_BINBYTES
        return push_counted(Kind::bytes, 1);
      case 'B':  // BINBYTES
        return push_counted(Kind::bytes, 4);
      case '\x8e':  // BINBYTES8
      case '\x96':  // BYTEARRAY8
        return push_counted(Kind::bytes, 8);
      default:
        return false;
    }
  }

  bool build_container(char opcode) {
    switch (opcode) {
      case ')':  // EMPTY_TUPLE
        return push({.kind = Kind::tuple});
      case '\x85':  // TUPLE1
      case '\x86':  // TUPLE2
      case '\x87':  // TUPLE3
        return push({.kind = Kind::tuple, .items = pop(static_cast<std::size_t>(opcode - '\x84'))});
      case 't':  // TUPLE
        return push({.kind = Kind::tuple, .items = pop_to_mark()});
      case '\x91':  // FROZENSET
        return push({.kind = Kind::frozen_set, .items = pop_to_mark()});
      case ']':  // EMPTY_LIST
        return push({.kind = Kind::list});
      case '}':  // EMPTY_DICT
        return push({.kind = Kind::dict});
      case '\x8f':  // EMPTY_SET
        return push({.kind = Kind::set});
      case 'a':  // APPEND
        return fill(Kind::list, pop(1));
      case 'e':  // APPENDS
        return fill(Kind::list, pop_to_mark());
      case 's':  // SETITEM
        return fill(Kind::dict, pop(2));
      case 'u':  // SETITEMS
        return fill(Kind::dict, pop_to_mark());
      case '\x90':  // ADDITEMS
        return fill(Kind::set, pop_to_mark());
      default:
        return false;
    }
  }

  bool build_object(char opcode) {
    switch (opcode) {
      case 'c': {  // GLOBAL
        const std::size_t first = rest_.find('\n');
        const std::string_view both = take(first == std::string_view::npos ? first : rest_.find('\n', first + 1));
        take(1);
        return push({.kind = Kind::global, .text = both});
      }
      case '\x93': {  // STACK_GLOBAL
        const auto names = pop(2);
        if (names[0]->text.size() + names[1]->text.size() > max_name_bytes) fail("a global's name is too long");
        return push({.kind = Kind::global,
                     .text = document_.joined_names_.emplace_back(names[0]->as_text() + "\n" + names[1]->as_text())});
      }
      case '\x92':  // NEWOBJ_EX, whose keyword arguments nothing here needs
        pop();
        [[fallthrough]];
      case '\x81':  // NEWOBJ
      case 'R': {   // REDUCE
        const auto call = pop(2);
        return push({.kind = Kind::object, .is_new = opcode != 'R', .callee = call[0], .arguments = call[1]});
      }
      case 'b': {  // BUILD
        const Value* state = pop();
        if (top().kind != Kind::object) fail("it sets the state of what is no object");
        top().state = state;
        return true;
      }
      case 'Q':  // BINPERSID
        return push({.kind = Kind::persistent, .arguments = pop()});
      default:
        return false;
    }
  }

  bool keep_books(char opcode) {
    switch (opcode) {
      case '\x80':  // PROTO
      case '\x95':  // FRAME
        take(opcode == '\x80' ? 1 : 8);
        return true;
      case '(':  // MARK
        if (marks_.size() == max_open) fail("it nests too deep");
        marks_.push_back(stack_.size());
        return true;
      case '0':  // POP
        pop();
        return true;
      case '1':  // POP_MARK
        pop_to_mark();
        return true;
      case '2':  // DUP
        return push(&top());
      case 'q':  // BINPUT
      case 'r':  // LONG_BINPUT
        return remember(little(opcode == 'q' ? 1 : 4));
      case '\x94':  // MEMOIZE
        return remember(memo_.size());
      case 'h':    // BINGET
      case 'j': {  // LONG_BINGET
        const std::uint64_t slot = little(opcode == 'h' ? 1 : 4);
        if (slot >= memo_.size() || memo_[slot] == nullptr) fail("it refers to a value that it never made");
        return push(memo_[slot]);
      }
      default:
        return false;
    }
  }

  [[noreturn]] void fail(const std::string& cause) const {
    throw Error("its pickle is damaged near byte " + std::to_string(document_.bytes_.size() - rest_.size()) + ": " +
                cause);
  }

  std::string_view take(std::uint64_t size) {
    if (size > rest_.size()) fail("it ends too soon");
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  std::uint64_t little(std::size_t size) {
    std::uint64_t number = 0;
    std::ranges::copy(take(size), reinterpret_cast<char*>(&number));
    return number;
  }

  bool push(Value* value) {
    if (stack_.size() == max_open) fail("it has too many values open at once");
    if (++pushed_ > max_values) throw Error("its pickle has more than " + std::to_string(max_values) + " values");
    stack_.push_back(value);
    return true;
  }
  bool push(Value&& value) { return push(&document_.values_.emplace_back(std::move(value))); }
  bool push_counted(Kind kind, std::size_t width) { return push({.kind = kind, .text = take(little(width))}); }

  bool push_integer(std::string_view bytes) {
    if (bytes.size() > sizeof(std::int64_t)) return push({.kind = Kind::long_integer, .text = bytes});
    std::int64_t number = !bytes.empty() && (bytes.back() & 0x80) != 0 ? -1 : 0;
    std::ranges::copy(bytes, reinterpret_cast<char*>(&number));
    return push({.kind = Kind::integer, .number = number});
  }

  std::size_t available() const { return stack_.size() - (marks_.empty() ? 0 : marks_.back()); }

  Value& top() {
    if (available() == 0) fail("it takes a value from an empty stack");
    return *stack_.back();
  }

  const Value* pop() {
    const Value* value = &top();
    stack_.pop_back();
    return value;
  }

  std::vector<const Value*> pop(std::size_t count) {
    std::vector<const Value*> values(count);
    while (count-- > 0) values[count] = pop();
    return values;
  }

  std::vector<const Value*> pop_to_mark() {
    if (marks_.empty()) fail("it closes a sequence that it never opened");
    std::vector<const Value*> values = pop(available());
    marks_.pop_back();
    return values;
  }

  bool fill(Kind kind, const std::vector<const Value*>& items) {
    Value& target = top();
    if (target.kind == Kind::object && target.items.empty()) target.is_sequence = kind != Kind::dict;
    const bool fits = target.kind == Kind::object ? target.is_sequence == (kind != Kind::dict) : target.kind == kind;
    if (!fits || (kind == Kind::dict && items.size() % 2 != 0)) fail("it adds items to what cannot take them");
    target.items.insert(target.items.end(), items.begin(), items.end());
    return true;
  }

  /// Picklers number their slots in order, so one far ahead is no reason to allocate.
  bool remember(std::uint64_t slot) {
    if (slot > pushed_ + 256 || slot > max_values) fail("a memo slot is out of range");
    if (slot >= memo_.size()) memo_.resize(slot + 1);
    memo_[slot] = &top();
    return true;
  }

  static constexpr std::size_t max_open = 1'000'000;
  static constexpr std::size_t max_name_bytes = 512;

  Document& document_;
  std::string_view rest_;
  std::vector<Value*> stack_;
  std::vector<std::size_t> marks_;
  std::vector<Value*> memo_;
  std::size_t pushed_ = 0;
};

Document::Document(std::string bytes) : bytes_(std::move(bytes)) { root_ = Machine(*this).run(); }

Data to_data(const Value& value) {
  std::size_t budget = max_items_of_data;
  return to_data(value, 0, budget);
}

}  // namespace shardwright::pickle
