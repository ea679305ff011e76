#include "checkpoint/dropping.hpp"

#include <fmt/format.h>
#include <fnmatch.h>

#include <set>
#include <shardwright/error.hpp>

#include "base/text.hpp"

namespace shardwright {
namespace {

constexpr const char* on_request = "--drop names it";
constexpr std::size_t max_objections_named = 8;

bool names(std::string pattern, std::string name) {
  for (std::string* text : {&pattern, &name}) {
    if (text->ends_with('/')) text->pop_back();
  }
  if (pattern == name || path_matches(pattern, name) || path_matches(pattern + ".**", name)) return true;
  return contains(name, '/') && ::fnmatch(pattern.c_str(), name.c_str(), FNM_PATHNAME | FNM_LEADING_DIR) == 0;
}

/// As a shell needs it.
std::string quoted_word(const std::string& word) {
  if (word.find_first_of(" \t\n\"'`$\\*?[]{}()<>|&;!#~") == std::string::npos) return word;
  return "'" + join(split(word, '\''), "'\\''") + "'";
}

}  // namespace

bool is_dropped(const std::vector<std::string>& patterns, const std::string& name) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) { return names(pattern, name); });
}

void drop_tensors(StateDict& state, const std::vector<std::string>& patterns) {
  std::erase_if(state.tensors, [&](const StateDict::Tensor& tensor) {
    const bool goes =
        is_dropped(patterns, tensor.name) || (tensor.owner && is_dropped(patterns, tensor.owner->parameter));
    if (goes) state.account.leave_out(tensor.name, on_request);
    return goes;
  });
}

void drop_files(StateDict& state, const std::vector<std::string>& patterns) {
  const auto goes = [&](const auto& thing) {
    if (!is_dropped(patterns, thing.name)) return false;
    state.account.leave_out(thing.name, on_request);
    return true;
  };
  std::erase_if(state.files, goes);
  std::erase_if(state.account.objections, goes);
}

void require_settled(const Account& account, const Data& patterns) {
  if (!account.objections.empty()) {
    const Account::Objection& first = account.objections.front();
    std::vector<std::string> all;
    std::vector<std::string> flags;
    for (const Account::Objection& objection : account.objections) {
      if (objection.why != first.why || all.size() == max_objections_named) continue;
      all.push_back(one_line(objection.name));
      flags.push_back("--drop " + quoted_word(objection.name));
    }
    throw Error(fmt::format("cannot carry {}", join(all)),
                {.cause = first.why,
                 .works = fmt::format("{}{}, to go without", first.works.empty() ? "" : first.works + "; or ",
                                      join(flags, " "))});
  }
  for (const Data& pattern : patterns.as_list()) {
    if (std::ranges::none_of(account.left_out,
                             [&](const Account::Entry& one) { return names(pattern.as_text(), one.name); })) {
      throw Error(fmt::format("no tensor or file matches `{}`", pattern.as_text()),
                  {.where = pattern.origin().empty() ? "--drop" : pattern.origin(),
                   .works = "a name that `inspect` shows, or a file's; `*` is one name or part of one, and `**` many"});
    }
  }
}

}  // namespace shardwright
