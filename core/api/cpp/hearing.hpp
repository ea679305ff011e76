// Passes a job's notes on to its caller, and keeps them for the result.
#pragma once

#include <shardwright/job.hpp>

#include "base/account_text.hpp"

namespace shardwright {

class Hearing {
 public:
  explicit Hearing(Callbacks callbacks) : given_(std::move(callbacks)), own_(given_) {
    own_.note = [this](const std::string& text) {
      // A command may open one checkpoint twice.
      if (contains(notes_, text)) return;
      notes_.push_back(text);
      if (given_.note) given_.note(text);
    };
  }
  Hearing(const Hearing&) = delete;
  Hearing& operator=(const Hearing&) = delete;

  const Callbacks& callbacks() const { return own_; }
  const std::vector<std::string>& notes() const { return notes_; }

  void tell(const Account& account) const {
    if (given_.account) return given_.account(account);
    if (!given_.note) return;
    for (const std::string& line : account_lines(account.changed)) given_.note("changed: " + line);
    for (const std::string& line : account_lines(account.left_out)) given_.note("left out: " + line);
  }

 private:
  Callbacks given_;
  Callbacks own_;
  std::vector<std::string> notes_;
};

}  // namespace shardwright
