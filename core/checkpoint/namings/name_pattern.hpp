// A tensor's name with holes, which can be matched and filled.
#pragma once

#include <map>
#include <optional>
#include <shardwright/data.hpp>
#include <string>
#include <vector>

namespace shardwright {

/// What stood in each hole.
using Captures = std::map<std::string, std::string>;

/// `{kind}` is weight or bias, and any other `{hole}` is a number. `*` is one name or part of one, and `**` is many;
/// those are known by their positions.
class NamePattern {
 public:
  /// One pattern for each way of choosing among `(a|b)`, the first choices first. `text` may also be a list.
  static std::vector<NamePattern> all_in(const Data& text);

  std::optional<Captures> match(std::string_view name) const;
  std::string fill(const Captures& captures) const;
  std::vector<std::string> holes() const;

 private:
  enum class Kind : std::uint8_t { text, number, kind, name, names };
  struct Token {
    Kind kind;
    /// Of a hole, its name.
    std::string text;
  };

  NamePattern(std::string_view text, const std::string& where);
  bool match_from(std::size_t token, std::string_view rest, Captures& captures) const;

  std::vector<Token> tokens_;
};

}  // namespace shardwright
