// A vector or a string whose copies share one set of elements until one of them is changed. A large checkpoint has a
// million pieces, and only a few hundred different regions among them.
#pragma once

#include <atomic>
#include <cstddef>
#include <initializer_list>
#include <type_traits>
#include <utility>

namespace shardwright {

/// It is the size of a pointer, and converts to and from `T`. `*` gives the `T` to read, and edit() the one to change.
template <class T>
class CopyOnWrite {
 public:
  using value_type = typename T::value_type;

  CopyOnWrite() = default;
  CopyOnWrite(T value) : held_(value.empty() ? nullptr : new Held{std::move(value)}) {}
  CopyOnWrite(std::initializer_list<value_type> elements) : CopyOnWrite(T(elements)) {}
  template <std::size_t size>
  CopyOnWrite(const char (&text)[size])
    requires std::is_same_v<value_type, char>
      : CopyOnWrite(T(text)) {}
  CopyOnWrite(const CopyOnWrite& other) noexcept : held_(other.held_) {
    if (held_ != nullptr) held_->owners.fetch_add(1, std::memory_order_relaxed);
  }
  CopyOnWrite(CopyOnWrite&& other) noexcept : held_(std::exchange(other.held_, nullptr)) {}
  CopyOnWrite& operator=(CopyOnWrite other) noexcept {
    std::swap(held_, other.held_);
    return *this;
  }
  // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDelete): the analyser cannot count owners.
  ~CopyOnWrite() { delete (held_ != nullptr && held_->owners.fetch_sub(1) == 1 ? held_ : nullptr); }

  const T& operator*() const { return held_ != nullptr ? held_->value : nothing; }
  operator const T&() const { return **this; }
  /// Gives this copy elements of its own first.
  T& edit() {
    if (held_ == nullptr || held_->owners > 1) {
      CopyOnWrite own;
      own.held_ = new Held{**this};
      std::swap(held_, own.held_);
    }
    return held_->value;
  }

  bool empty() const { return (**this).empty(); }
  std::size_t size() const { return (**this).size(); }
  const value_type* data() const { return (**this).data(); }
  auto begin() const { return (**this).begin(); }
  auto end() const { return (**this).end(); }
  const value_type& front() const { return (**this).front(); }
  const value_type& back() const { return (**this).back(); }
  const value_type& at(std::size_t index) const { return (**this).at(index); }
  const value_type& operator[](std::size_t index) const { return (**this)[index]; }

  /// These call edit(), even where the caller only reads. To keep sharing, read through `*`.
  value_type& operator[](std::size_t index) { return edit()[index]; }
  void push_back(value_type element) { edit().push_back(std::move(element)); }
  template <class... Arguments>
  value_type& emplace_back(Arguments&&... arguments) {
    return edit().emplace_back(std::forward<Arguments>(arguments)...);
  }
  void reserve(std::size_t count) { edit().reserve(count); }
  void pop_back() { edit().pop_back(); }
  void assign(std::size_t count, const value_type& element) { edit().assign(count, element); }
  void resize(std::size_t count, const value_type& element = {}) { edit().resize(count, element); }
  void clear() { *this = CopyOnWrite(); }

  friend bool operator==(const CopyOnWrite& a, const CopyOnWrite& b) { return a.held_ == b.held_ || *a == *b; }
  friend bool operator==(const CopyOnWrite& a, const T& b) { return *a == b; }
  friend auto operator<=>(const CopyOnWrite& a, const CopyOnWrite& b) { return *a <=> *b; }

 private:
  struct Held {
    T value;
    std::atomic<std::size_t> owners = 1;
  };

  static inline const T nothing{};
  Held* held_ = nullptr;
};

}  // namespace shardwright
