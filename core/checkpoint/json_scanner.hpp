// JSON in the form that its usual writer gives it, read straight from the text. Headers may list 800,000 shards, and
// Data for each would take longer than copying them. A scanner judges nothing: at whatever it does not expect, its
// caller starts again with parse_json(), which takes any form and says what is wrong.
#pragma once

#include <algorithm>
#include <charconv>
#include <optional>
#include <shardwright/error.hpp>
#include <shardwright/limits.hpp>
#include <string_view>

#include "base/parse.hpp"
#include "checkpoint/json_text.hpp"

namespace shardwright {

class JsonScanner {
 public:
  /// Returns what `scan` does, or nothing if the text is not as it expects.
  template <class Scan>
  static auto if_usual(Scan scan) -> std::optional<decltype(scan())> {
    try {
      return scan();
    } catch (const Unusual&) {
      return std::nullopt;
    }
  }

  static void require(bool is_usual) {
    if (!is_usual) throw Unusual();
  }

  /// Returns `use` of a part of the text, parsed. An Error from either makes the text unusual.
  template <class Use>
  static auto with_parsed(std::string_view json, Use use) {
    try {
      return use(parse_json(json, {}));
    } catch (const Error&) {
      throw Unusual();
    }
  }

  /// So that a table of tensors which is past a limit is refused before any memory is spent on it.
  static void require_modest(std::string_view json) {
    constexpr std::int64_t values = JsonLimits().values;
    require(std::ssize(json) < values ||
            (std::ranges::count(json, '}') < max_tensors && std::ranges::count(json, ',') < values / 2));
  }

  explicit JsonScanner(std::string_view text = {}) : rest_(text) {}

  std::string_view rest() const { return rest_; }

  [[gnu::always_inline]] bool take(std::string_view literal) {
    if (rest_.size() < literal.size() || std::memcmp(rest_.data(), literal.data(), literal.size()) != 0) return false;
    rest_.remove_prefix(literal.size());
    return true;
  }

  [[gnu::always_inline]] JsonScanner& expect(std::string_view literal) {
    require(take(literal));
    return *this;
  }

  JsonScanner& skip_spaces() {
    while (take(" ")) {
    }
    return *this;
  }

  std::string_view next(std::size_t size) {
    require(size <= rest_.size());
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  /// Up to the next quote or escape.
  std::string_view plain() { return next(plain_size(rest_)); }
  std::string_view until(char end) { return next(rest_.find(end)); }

  /// Not negative, and with no zero before it.
  std::int64_t number() {
    std::int64_t value = 0;
    const auto [end, problem] = std::from_chars(rest_.begin(), rest_.end(), value);
    const std::string_view digits = next(static_cast<std::size_t>(end - rest_.begin()));
    require(problem == std::errc() && (digits == "0" || digits.front() > '0'));
    return value;
  }

 private:
  struct Unusual {};

  std::string_view rest_;
};

}  // namespace shardwright
