// An account as people read it, and as data.
#pragma once

#include <map>
#include <shardwright/account.hpp>
#include <shardwright/text.hpp>

namespace shardwright {

/// A line for each reason, with the names that share it.
inline std::vector<std::string> account_lines(const std::vector<Account::Entry>& entries) {
  constexpr std::size_t max_names = 24;
  std::vector<std::string> reasons;
  std::map<std::string, std::vector<std::string>> names;
  for (const auto& [name, why] : entries) {
    if (names[why].empty()) reasons.push_back(why);
    names[why].push_back(name);
  }
  std::vector<std::string> lines;
  for (const std::string& why : reasons)
    lines.push_back(one_line(some_of(fold_numbered(names[why]), max_names) + " (" + why + ")"));
  return lines;
}

inline Data to_data(const std::vector<Account::Entry>& entries) {
  Data::List list;
  for (const auto& [name, why] : entries) list.push_back({{"name", name}, {"why", why}});
  return list;
}

inline Data to_data(const Account& account) {
  return {{"changed", to_data(account.changed)}, {"left_out", to_data(account.left_out)}};
}

}  // namespace shardwright
