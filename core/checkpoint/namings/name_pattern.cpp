#include "checkpoint/namings/name_pattern.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

namespace shardwright {
namespace {

constexpr std::size_t max_choices = 256;
/// Matching backtracks over each.
constexpr std::size_t max_wildcards = 4;
constexpr std::size_t max_digits = 9;

void expand(const std::string& text, const std::string& where, std::vector<std::string>& choices) {
  const std::size_t open = text.find('(');
  const std::size_t close = text.find(')');
  if (choices.size() == max_choices || open > close || (open != close && close == std::string::npos) ||
      text.find('(', open + 1) < close) {
    throw Error(fmt::format("the pattern `{}` has unpaired or nested brackets, or too many choices", text),
                {.where = where});
  }
  if (open == close) return choices.push_back(text);
  for (const std::string& choice : split(text.substr(open + 1, close - open - 1), '|'))
    expand(text.substr(0, open) + choice + text.substr(close + 1), where, choices);
}

}  // namespace

std::vector<NamePattern> NamePattern::all_in(const Data& text) {
  std::vector<NamePattern> patterns;
  for (const Data& item : text.is_text() ? Data::List(1, text) : text.as_list()) {
    std::vector<std::string> choices;
    expand(item.as_text(), item.origin(), choices);
    for (const std::string& choice : choices) patterns.push_back({choice, item.origin()});
  }
  return patterns;
}

NamePattern::NamePattern(std::string_view text, const std::string& where) {
  std::size_t wildcards = 0;
  while (!text.empty()) {
    std::size_t size = text.find_first_of("{*");
    if (size > 0) {
      tokens_.push_back({Kind::text, std::string(text.substr(0, size))});
    } else if (text.front() == '*') {
      size = text.starts_with("**") ? 2 : 1;
      tokens_.push_back({size == 2 ? Kind::names : Kind::name, std::to_string(++wildcards)});
    } else {
      size = text.find('}') + 1;
      if (size == 0) throw Error("a pattern has a { without its }", {.where = where});
      const std::string hole(text.substr(1, size - 2));
      tokens_.push_back({hole == "kind" ? Kind::kind : Kind::number, hole});
    }
    text.remove_prefix(std::min(size, text.size()));
  }
  if (wildcards > max_wildcards)
    throw Error(fmt::format("a pattern has more than {} wildcards", max_wildcards), {.where = where});
}

std::optional<Captures> NamePattern::match(std::string_view name) const {
  // Most names that a pattern is tried on begin alike.
  if (!tokens_.empty() && tokens_.back().kind == Kind::text && !name.ends_with(tokens_.back().text))
    return std::nullopt;
  Captures captures;
  return match_from(0, name, captures) ? std::optional(std::move(captures)) : std::nullopt;
}

bool NamePattern::match_from(std::size_t token, std::string_view rest, Captures& captures) const {
  if (token == tokens_.size()) return rest.empty();
  const auto& [kind, text] = tokens_[token];
  const auto takes = [&](std::size_t size) {
    if (!match_from(token + 1, rest.substr(size), captures)) return false;
    if (tokens_[token].kind != Kind::text) captures[tokens_[token].text] = rest.substr(0, size);
    return true;
  };
  if (kind == Kind::text) return rest.starts_with(text) && takes(text.size());
  if (kind == Kind::kind) return (rest.starts_with("weight") && takes(6)) || (rest.starts_with("bias") && takes(4));
  if (kind == Kind::number) {
    const std::size_t digits = std::min(rest.find_first_not_of("0123456789"), rest.size());
    return digits > 0 && digits <= max_digits && takes(digits);
  }
  for (std::size_t size = std::min(kind == Kind::name ? rest.find('.') : rest.size(), rest.size()); size > 0; --size) {
    if (takes(size)) return true;
  }
  return false;
}

std::string NamePattern::fill(const Captures& captures) const {
  std::string name;
  for (const auto& [kind, text] : tokens_) {
    if (kind != Kind::text && !captures.contains(text))
      throw Error(fmt::format("a pattern has a hole or wildcard ({}) that the one it is filled from lacks", text));
    name += kind == Kind::text ? text : captures.at(text);
  }
  return name;
}

std::vector<std::string> NamePattern::holes() const {
  std::vector<std::string> names;
  for (const auto& [kind, text] : tokens_) {
    if (kind != Kind::text) names.push_back(text);
  }
  return names;
}

}  // namespace shardwright
