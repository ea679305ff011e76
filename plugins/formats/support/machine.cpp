// The stack machine that turns a pickle's opcodes into values.
#include <algorithm>
#include <shardwright/error.hpp>
#include <unordered_map>
#include <utility>

#include "pickle.hpp"
#include "tokens.hpp"

namespace shardwright::pickle {

using Kind = Value::Kind;

/// Protocols 2 to 5. Each opcode uses up a byte and makes at most one value, so the work is linear in the input.
class Document::Machine {
 public:
  explicit Machine(Document& document)
      : document_(document),
        size_bytes_(std::ssize(document.bytes_)),
        read_bytes_(size_bytes_),
        rest_(document.bytes_) {}

  /// It holds a window of the pickle, and of the memo only the slots that are `recalled`.
  Machine(Document& document, Read read, std::int64_t size_bytes, const Sieve& sieve, std::vector<bool> recalled)
      : document_(document),
        read_(std::move(read)),
        size_bytes_(size_bytes),
        sieve_(&sieve),
        is_recalled_(std::move(recalled)) {}

  const Value* run() {
    for (char opcode = next(); opcode != '.'; opcode = next()) {
      if (!push_scalar(opcode) && !build_container(opcode) && !build_object(opcode)) keep_books(opcode);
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
        return push({.kind = Kind::integer, .number = static_cast<std::int64_t>(little())});
      case 'J':     // BININT
      case '\x8a':  // LONG1
      case '\x8b':  // LONG4
        return push_integer(argument_);
      case 'G':  // BINFLOAT
        return push({.kind = Kind::real, .number = static_cast<std::int64_t>(__builtin_bswap64(little()))});
      case '\x8c':  // SHORT_BINUNICODE
      case 'U':     // SHORT_BINSTRING
      case 'X':     // BINUNICODE
      case 'T':     // BINSTRING
      case '\x8d':  // BINUNICODE8
        return push({.kind = Kind::text, .text = lasting(argument_)});
      case 'C':     // SHORT_BINBYTES
      case 'B':     // BINBYTES
      case '\x8e':  // BINBYTES8
      case '\x96':  // BYTEARRAY8
        return push({.kind = Kind::bytes, .text = lasting(argument_)});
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
      case 'c':  // GLOBAL
        return push({.kind = Kind::global, .text = lasting(argument_.substr(0, argument_.size() - 1))});
      case '\x93': {  // STACK_GLOBAL
        const auto names = pop(2);
        if (names[0]->text.size() + names[1]->text.size() > max_name_bytes) fail("a global's name is too long");
        return push({.kind = Kind::global, .text = keep(names[0]->as_text() + "\n" + names[1]->as_text())});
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
        raise_over(top(), top().state = state);
        is_entangled_ = is_entangled_ || top().is_lasting;
        if (ends_entry()) sift(table_at(marks_.back()), pop(available()));
        return true;
      }
      case 'Q':  // BINPERSID
        return push({.kind = Kind::persistent, .has_storage = true, .arguments = pop()});
      default:
        return false;
    }
  }

  void keep_books(char opcode) {
    switch (opcode) {
      case '(':  // MARK
        if (marks_.size() == max_height) fail("it nests too deep");
        marks_.push_back(stack_.size());
        break;
      case '0':  // POP
        pop();
        break;
      case '1':  // POP_MARK
        pop_to_mark();
        break;
      case '2':  // DUP
        push(&top());
        break;
      case 'q':  // BINPUT
      case 'r':  // LONG_BINPUT
        remember(little());
        break;
      case '\x94':  // MEMOIZE
        remember(slots_);
        break;
      case 'h':  // BINGET
      case 'j':  // LONG_BINGET
        push(recall(little()));
        break;
      default:  // PROTO and FRAME
        break;
    }
  }

  [[noreturn]] void fail(const std::string& cause) const {
    throw Error("its pickle is damaged near byte " + std::to_string(read_bytes_ - std::ssize(rest_)) + ": " + cause);
  }

  /// Brings that many bytes into sight, if the pickle has them.
  void look_ahead(std::uint64_t bytes) {
    const std::int64_t unread_bytes = size_bytes_ - read_bytes_;
    if (bytes <= rest_.size() || unread_bytes == 0) return;
    const auto size =
        static_cast<std::int64_t>(std::min<std::uint64_t>(unread_bytes, std::max<std::uint64_t>(bytes, window_bytes)));
    window_ = std::string(rest_) + read_(read_bytes_, size);
    rest_ = window_;
    read_bytes_ += size;
  }

  std::string_view keep(std::string text) { return document_.made_.texts.emplace_back(std::move(text)); }
  std::string_view lasting(std::string_view text) { return sieve_ == nullptr ? text : keep(std::string(text)); }

  /// Returns the opcode, and keeps its argument.
  char next() {
    look_ahead(max_global_bytes);
    if (rest_.empty()) fail("it ends too soon");
    const char opcode = rest_.front();
    const std::optional<Token> token = token_at(rest_);
    if (!token)
      fail(
          "opcode " + std::to_string(static_cast<unsigned char>(opcode)) +
          " is not of pickle protocols 2 to 5; if it was saved with an older `pickle_protocol`, save it again without");
    if (std::cmp_less(token->argument_bytes, size_bytes_)) look_ahead(token->head_bytes + token->argument_bytes);
    if (token->head_bytes > rest_.size() || token->argument_bytes > rest_.size() - token->head_bytes)
      fail("it ends too soon");
    argument_ = rest_.substr(token->head_bytes, token->argument_bytes);
    rest_.remove_prefix(token->head_bytes + token->argument_bytes);
    return opcode;
  }

  /// An argument of up to eight bytes, as a number.
  std::uint64_t little() const {
    std::uint64_t number = 0;
    std::ranges::copy(argument_, reinterpret_cast<char*>(&number));
    return number;
  }

  void raise_over(Value& value, const Value* part) const {
    if (part == nullptr) return;
    value.has_storage = value.has_storage || part->has_storage;
    if (part->height < value.height) return;
    if (part->height == max_height) fail("it nests too deep");
    value.height = static_cast<std::uint16_t>(part->height + 1);
  }

  bool push(Value* value) {
    if (stack_.size() == max_open) fail("it has too many values open at once");
    ++pushed_;
    stack_.push_back(value);
    return true;
  }

  bool push(Value&& value) {
    for (const Value* part : value.items) raise_over(value, part);
    for (const Value* part : {value.callee, value.arguments}) raise_over(value, part);
    return push(&document_.made_.values.emplace_back(std::move(value)));
  }

  bool push_integer(std::string_view bytes) {
    if (bytes.size() > sizeof(std::int64_t)) return push({.kind = Kind::long_integer, .text = lasting(bytes)});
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
    if (const std::string_view table = marks_.size() == 1 ? table_at(stack_.size()) : ""; !table.empty()) {
      sift(table, items);
      return true;
    }
    is_entangled_ = is_entangled_ || target.is_lasting;
    for (const Value* item : items) raise_over(target, item);
    target.items.insert(target.items.end(), items.begin(), items.end());
    return true;
  }

  /// Picklers number their slots in order, so one far ahead is no reason to allocate.
  void remember(std::uint64_t slot) {
    if (slot > pushed_ + 256) fail("a memo slot is out of range");
    slots_ = std::max(slots_, slot + 1);
    Value* value = &top();
    if (sieve_ == nullptr) {
      memo_.resize(slots_);
      memo_[slot] = value;
    } else if (slot < is_recalled_.size() && is_recalled_[slot]) {
      sparse_memo_[slot] = outlasting(value);
    }
  }

  Value* recall(std::uint64_t slot) {
    Value* value = sieve_ != nullptr ? sparse_memo_[slot] : (slot < memo_.size() ? memo_[slot] : nullptr);
    if (value == nullptr) fail("it refers to a value that it never made");
    return value;
  }

  /// The value, or one like it, that is still there once its entry has been sifted.
  Value* outlasting(Value* value) {
    if (value->is_lasting) return value;
    if (value->kind != Kind::text && value->kind != Kind::global) {
      is_entangled_ = true;
      return value;
    }
    Store& store = document_.recalled_;
    return &store.values.emplace_back(
        Value{.kind = value->kind, .is_lasting = true, .text = store.texts.emplace_back(value->text)});
  }

  /// The name of the sieve's table, if the first `height` values of the stack end in it; else empty. Those are the
  /// pickled object, the dict of its attributes, and after a mark their names and values.
  std::string_view table_at(std::size_t height) const {
    if (sieve_ == nullptr || marks_.front() != 2 || height < 4 || height % 2 != 0) return {};
    const auto table = std::ranges::find(sieve_->tables, stack_[height - 2]->text);
    return table != sieve_->tables.end() && stack_[height - 1]->kind == Kind::dict ? *table : "";
  }

  /// A pickler may put all of a dict's entries on the stack before it adds any.
  bool ends_entry() {
    return marks_.size() == 2 && available() % 2 == 0 && !table_at(marks_.back()).empty() &&
           std::ranges::count(sieve_->classes, top().name()) > 0;
  }

  /// Gives entries to the sieve, and forgets all that was made since the last ones unless anything may refer to it.
  void sift(std::string_view table, const std::vector<const Value*>& entries) {
    constexpr std::size_t most_examined = 64;
    for (std::size_t i = 0; i < entries.size(); i += 2) sieve_->take(table, *entries[i], *entries[i + 1]);
    Store& made = document_.made_;
    if (!std::exchange(is_entangled_, false) && stack_.size() <= most_examined &&
        std::ranges::all_of(stack_, &Value::is_lasting)) {
      made.values.resize(lasting_values_);
      made.texts.resize(lasting_texts_);
    }
    for (; lasting_values_ < made.values.size(); ++lasting_values_) made.values[lasting_values_].is_lasting = true;
    lasting_texts_ = made.texts.size();
  }

  static constexpr std::size_t max_open = 1'000'000;
  /// Python stops at a lower one.
  static constexpr std::uint16_t max_height = 4096;
  static constexpr std::size_t max_name_bytes = 512;

  Document& document_;
  Read read_;
  std::int64_t size_bytes_;
  std::int64_t read_bytes_ = 0;
  std::string window_;
  std::string_view rest_;
  std::string_view argument_;
  std::vector<Value*> stack_;
  std::vector<std::size_t> marks_;
  std::vector<Value*> memo_;
  std::uint64_t slots_ = 0;
  std::size_t pushed_ = 0;

  const Sieve* sieve_ = nullptr;
  std::vector<bool> is_recalled_;
  std::unordered_map<std::uint64_t, Value*> sparse_memo_;
  std::size_t lasting_values_ = 0;
  std::size_t lasting_texts_ = 0;
  /// The memo or a lasting value refers to one that is not.
  bool is_entangled_ = false;
};

Document::Document(const Excerpts& file, Range bytes, const Sieve* sieve) {
  // A longer one is fetched twice, so that it takes no memory if it is refused.
  constexpr std::int64_t most_held_bytes = 16 << 20;
  const bool is_held = bytes.size() <= most_held_bytes;
  if (is_held) bytes_ = file.read(bytes.begin, bytes.size());
  const Read read = [&](std::int64_t offset, std::int64_t size) {
    return is_held ? bytes_.substr(offset, size) : file.read(bytes.begin + offset, size);
  };
  std::vector<bool> recalled;
  require_within_limits(read, bytes.size(), sieve == nullptr ? nullptr : &recalled);
  if (sieve != nullptr) {
    root_ = Machine(*this, read, bytes.size(), *sieve, std::move(recalled)).run();
    return;
  }
  if (!is_held) bytes_ = read(0, bytes.size());
  root_ = Machine(*this).run();
}

}  // namespace shardwright::pickle
