// Python's pickles as inert data. Nothing is imported or called: a call is only recorded.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <shardwright/data.hpp>
#include <shardwright/limits.hpp>
#include <shardwright/region.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "excerpts.hpp"

namespace shardwright::pickle {

/// For whatever walks the values, which may share parts and form cycles.
inline constexpr int max_depth = 64;

struct Value {
  // clang-format off
  enum class Kind : std::uint8_t {
    none, boolean, integer, long_integer, real, text, bytes, tuple, list, set, frozen_set, dict, global, object, persistent,
  };
  // clang-format on

  Kind kind = Kind::none;
  /// Of an object: it was made by `__new__`, not by a call.
  bool is_new = false;
  /// Of an object: `items` were appended to it, and are not keys and values.
  bool is_sequence = false;
  /// It is a storage, or one was below it when it was put in. So it is a tensor, or holds some.
  bool has_storage = false;
  /// It was made before the entry that a Sieve is given next.
  bool is_lasting = false;
  /// The levels of values below it, as far as they were there when they were put in.
  std::uint16_t height = 0;
  /// A boolean, an integer, or the bits of a real.
  std::int64_t number = 0;
  /// Text, bytes, the bytes of a long integer, or a global's module and name with a line break between.
  std::string_view text{};
  /// In a dict, keys and values take turns.
  std::vector<const Value*> items{};
  /// Of an object. A persistent id is its `arguments`.
  const Value* callee = nullptr;
  const Value* arguments = nullptr;
  const Value* state = nullptr;

  bool is_none() const { return kind == Kind::none; }
  /// A dict, or an object that is filled like one, such as an OrderedDict.
  bool is_mapping() const;
  /// The name of a global, or of an object's class or function, without its module, which moves between versions.
  std::string_view name() const;

  /// A mapping's value or an object's attribute; None if there is none.
  const Value& operator[](std::string_view key) const;
  /// These throw if the value is of another kind, or lacks what is asked for.
  const Value& at(std::string_view key) const;
  const Value& item(std::size_t position) const;
  const Value& argument(std::size_t position) const;
  std::int64_t as_int() const;
  std::string as_text() const;
  /// From a tuple, a list or a torch.Size. None is negative.
  Shape as_sizes() const;
  /// A mapping's keys and values.
  std::vector<std::pair<const Value*, const Value*>> entries() const;
};

/// Takes the entries of a pickled object's long dicts as they are read, so that their values need not be kept.
struct Sieve {
  /// The attributes that hold those dicts, which stay empty.
  std::vector<std::string_view> tables;
  /// An object of one of these ends an entry as soon as it has its state.
  std::vector<std::string_view> classes;
  /// The key and the value are valid during the call.
  std::function<void(std::string_view table, const Value& key, const Value& value)> take;
};

/// Owns a pickle's values.
class Document {
 public:
  /// Throws for a pickle that is malformed or past the limits.
  Document(const Excerpts& file, Range bytes, const Sieve* sieve = nullptr);
  Document(const Document&) = delete;
  Document& operator=(const Document&) = delete;

  const Value& root() const { return *root_; }
  /// Only without a sieve.
  std::string_view bytes() const { return bytes_; }

 private:
  class Machine;

  struct Store {
    std::deque<Value> values;
    /// Those that do not lie in `bytes_`.
    std::deque<std::string> texts;
  };

  std::string bytes_;
  Store made_;
  /// Copies of plain values that the memo will give again, after the entries that they came in are gone.
  Store recalled_;
  const Value* root_ = nullptr;
};

/// Plain values as they are, mappings and namespaces as tables, and any other object as the name of its class.
Data to_data(const Value& value);

}  // namespace shardwright::pickle
