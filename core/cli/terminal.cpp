#include "cli/terminal.hpp"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>
#include <utf8.h>

#include <cstdio>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

namespace shardwright::cli {
namespace {

constexpr std::chrono::milliseconds redraw_every{100};

/// Whether a terminal obeys the character instead of showing it, or it reverses the text around it.
bool is_control(std::uint32_t code) {
  return (code < 0x20 && code != '\n' && code != '\t') || (code >= 0x7F && code < 0xA0) ||
         (code >= 0x2028 && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069);
}

/// The escapes are JSON's, so JSON stays JSON.
std::string printable(std::string_view text) {
  const std::string valid = utf8::replace_invalid(text);
  std::string out;
  for (auto next = valid.begin(); next != valid.end();) {
    const auto start = next;
    if (const std::uint32_t code = utf8::unchecked::next(next); is_control(code)) {
      out += fmt::format("\\u{:04x}", code);
    } else {
      out.append(start, next);
    }
  }
  return out;
}

bool put(std::FILE* stream, std::string_view text) {
  return std::fwrite(text.data(), 1, text.size(), stream) == text.size() && std::fflush(stream) == 0;
}

std::string duration_text(std::int64_t seconds) {
  if (seconds < 3600) return fmt::format("{}:{:02}", seconds / 60, seconds % 60);
  return fmt::format("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
}

int terminal_columns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

Terminal::Terminal() : is_interactive_(isatty(STDERR_FILENO) != 0) {}

void Terminal::result(std::string_view text) {
  clear_bar();
  if (!put(stdout, printable(text))) throw Error("cannot write to standard output");
}

void Terminal::message(std::string_view label, std::string_view text) {
  clear_bar();
  put(stderr, fmt::format("{}: {}\n", label, printable(text)));
}

void Terminal::progress(const std::string& task, std::int64_t done_bytes, std::int64_t total_bytes) {
  if (!is_interactive_) return;
  const Clock::time_point now = Clock::now();
  if (done_bytes == 0) started_ = drawn_ = now;
  const bool is_last = has_bar_ && done_bytes == total_bytes;
  if (now - drawn_ < redraw_every && !is_last) return;
  drawn_ = now;
  const double share = static_cast<double>(done_bytes) / static_cast<double>(total_bytes);
  const double seconds = std::chrono::duration<double>(now - started_).count();
  const std::string figures =
      fmt::format("{:3.0f}%  {} of {}  {}/s  {} left", 100 * share, human_bytes(done_bytes), human_bytes(total_bytes),
                  human_bytes(static_cast<std::int64_t>(static_cast<double>(done_bytes) / seconds)),
                  duration_text(static_cast<std::int64_t>(seconds / share - seconds + 0.99)));
  const int width = std::clamp(terminal_columns() - 60, 0, 40);
  std::string bar;
  for (int i = 0; i < width; ++i) bar += i < share * width ? "█" : "░";
  put(stderr, fmt::format("\r{} {} {}\033[K", task, bar, figures));
  has_bar_ = true;
}

void Terminal::clear_bar() {
  if (has_bar_) put(stderr, "\r\033[K");
  has_bar_ = false;
}

}  // namespace shardwright::cli
