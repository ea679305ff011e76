// All that the command prints: results to standard output; notes, errors and progress to standard error.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace shardwright::cli {

/// Control characters in a checkpoint's names are shown as escapes, and never reach the terminal.
class Terminal {
 public:
  Terminal();

  void result(std::string_view text);
  void message(std::string_view label, std::string_view text);
  /// Draws a bar with the rate and the time left, if standard error is a terminal and the work takes a while.
  void progress(const std::string& task, std::int64_t done_bytes, std::int64_t total_bytes);

 private:
  using Clock = std::chrono::steady_clock;

  void clear_bar();

  bool is_interactive_;
  bool has_bar_ = false;
  Clock::time_point started_;
  Clock::time_point drawn_;
};

}  // namespace shardwright::cli
