#include "checkpoint/dropping.hpp"

#include <fmt/format.h>
#include <fnmatch.h>

#include <shardwright/error.hpp>
#include <shardwright/finder.hpp>
#include <shardwright/open_model.hpp>
#include <shardwright/text.hpp>

#include "base/tensor_pattern.hpp"

namespace shardwright {
namespace {

constexpr const char* on_request = "--drop names it";
constexpr std::size_t max_objections_named = 8;

/// A dot means nothing in a file's name, so `tokenizer` is only the folder.
bool names_file(std::string pattern, std::string name) {
  for (std::string* text : {&pattern, &name}) {
    if (text->ends_with('/')) text->pop_back();
  }
  const int flags = FNM_LEADING_DIR | (pattern.find("**") == std::string::npos ? FNM_PATHNAME : 0);
  return pattern == name || ::fnmatch(pattern.c_str(), name.c_str(), flags) == 0;
}

/// For a name that may be a file's or a tensor's.
auto names_either(const Registry& registry) {
  return [&finder = registry.get<Finder>(default_extension)](const std::string& pattern, const std::string& name) {
    return names_file(pattern, name) || (!finder.loader_reads(name) && names_tensor(pattern, name));
  };
}

template <class Names>
bool any_names(const std::vector<std::string>& patterns, const std::string& name, Names names) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) { return names(pattern, name); });
}

/// As a shell needs it.
std::string quoted_word(const std::string& word) {
  if (word.find_first_of(" \t\n\"'`$\\*?[]{}()<>|&;!#~") == std::string::npos) return word;
  return "'" + join(split(word, '\''), "'\\''") + "'";
}

}  // namespace

bool is_dropped(const Registry& registry, const std::vector<std::string>& patterns, const std::string& name) {
  return any_names(patterns, name, names_either(registry));
}

void drop_tensors(StateDict& state, const std::vector<std::string>& patterns) {
  std::erase_if(state.tensors, [&](const StateDict::Tensor& tensor) {
    const bool goes = any_names(patterns, tensor.name, names_tensor) ||
                      (tensor.owner && any_names(patterns, tensor.owner->parameter, names_tensor));
    if (goes) state.account.leave_out(tensor.name, on_request);
    return goes;
  });
}

void drop_files(const Registry& registry, StateDict& state, const std::vector<std::string>& patterns) {
  const auto goes = [&](const std::string& name, auto names) {
    if (!any_names(patterns, name, names)) return false;
    if (!contains(state.account.left_out, Account::Entry{name, on_request})) state.account.leave_out(name, on_request);
    return true;
  };
  std::erase_if(state.files, [&](const SideFile& side) { return goes(side.name, names_file); });
  std::erase_if(state.account.objections,
                [&](const Account::Objection& one) { return goes(one.name, names_either(registry)); });
}

void require_settled(const Registry& registry, const Account& account, const Data& patterns) {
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
    if (std::ranges::none_of(account.left_out, [&](const Account::Entry& one) {
          return names_either(registry)(pattern.as_text(), one.name);
        })) {
      throw Error(fmt::format("no tensor or file matches `{}`", pattern.as_text()),
                  {.where = pattern.origin().empty() ? "--drop" : pattern.origin(),
                   .works = "a name that `inspect` shows, or a file's; `*` is one name or part of one, and `**` many"});
    }
  }
}

}  // namespace shardwright
