#include "renames.hpp"

#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

namespace shardwright::huggingface {

Respelling::Respelling(const Data& entry, std::vector<std::string> scope) : scope_(std::move(scope)) {
  const std::vector<std::string> texts = entry.as_texts();
  is_optional_ = texts.size() == 3 && texts[2] == "optional";
  const auto fault = [&] {
    return Error("a rename is two spellings with the same holes, and perhaps `optional`", {.where = entry.origin()});
  };
  if (texts.size() != 2 && !is_optional_) throw fault();
  saved_ = parse(texts[0]);
  held_ = parse(texts[1]);
  if (std::ranges::count(saved_.words, true, &Word::is_hole) != std::ranges::count(held_.words, true, &Word::is_hole))
    throw fault();
  auto other = held_.words.begin();
  for (const Word& word : saved_.words) {
    if (!word.is_hole) continue;
    other = std::ranges::find(other, held_.words.end(), true, &Word::is_hole);
    (other++)->choices = word.choices;
  }
}

Respelling::Spelling Respelling::parse(std::string_view text) {
  Spelling spelling;
  spelling.is_at_start = text.starts_with('^');
  for (std::string& word : split(text.substr(spelling.is_at_start ? 1 : 0), '.')) {
    if (word == "*") {
      spelling.words.push_back({"", true});
    } else if (word.starts_with('(') && word.ends_with(')')) {
      spelling.words.push_back({"", true, split(word.substr(1, word.size() - 2), '|')});
    } else {
      if (word.size() > spelling.clue.size()) spelling.clue = word;
      spelling.words.push_back({std::move(word)});
    }
  }
  return spelling;
}

/// npos unless the spelling stands at `at`.
std::size_t Respelling::end_of_match(const Spelling& spelling, std::string_view name, std::size_t at,
                                     std::vector<std::string>& holes) {
  holes.clear();
  for (const Word& word : spelling.words) {
    if (at > name.size()) return std::string::npos;
    const std::string_view found = name.substr(at, name.find('.', at) - at);
    if (word.is_hole ? !word.choices.empty() && !contains(word.choices, found) : found != word.text)
      return std::string::npos;
    if (word.is_hole) holes.emplace_back(found);
    at += found.size() + 1;
  }
  return at - 1;
}

std::size_t Respelling::start_of_scope(const std::string& name) const {
  if (scope_.empty()) return 0;
  for (std::size_t at = 0, dot = 0; (dot = name.find('.', at)) != std::string::npos; at = dot + 1) {
    if (contains(scope_, std::string_view(name).substr(at, dot - at))) return dot + 1;
  }
  return std::string::npos;
}

bool Respelling::replace(const Spelling& from, const Spelling& to, std::string& name) const {
  if (name.find(from.clue) == std::string::npos) return false;
  std::vector<std::string> holes;
  for (std::size_t at = start_of_scope(name); at != std::string::npos;) {
    if (const std::size_t end = end_of_match(from, name, at, holes); end != std::string::npos) {
      std::vector<std::string> words;
      auto hole = holes.begin();
      for (const Word& word : to.words) words.push_back(word.is_hole ? *hole++ : word.text);
      name.replace(at, end - at, join(words, "."));
      return true;
    }
    const std::size_t dot = from.is_at_start ? std::string::npos : name.find('.', at);
    at = dot == std::string::npos ? dot : dot + 1;
  }
  return false;
}

}  // namespace shardwright::huggingface
