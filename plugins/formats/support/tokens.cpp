#include "tokens.hpp"

#include <algorithm>
#include <array>
#include <shardwright/error.hpp>
#include <shardwright/limits.hpp>

namespace shardwright::pickle {
namespace {

constexpr std::int64_t max_bytes = 1'000'000'000;
constexpr std::int64_t max_opcodes = 100'000'000;

struct Form {
  bool is_known = false;
  std::uint8_t fixed_bytes = 0;
  /// If not 0, a number of this width comes first and counts the argument's bytes.
  std::uint8_t count_bytes = 0;
};

constexpr auto forms = [] {
  std::array<Form, 256> all{};
  const auto set = [&](std::string_view opcodes, std::uint8_t fixed_bytes, std::uint8_t count_bytes) {
    for (const char opcode : opcodes) all[static_cast<unsigned char>(opcode)] = {true, fixed_bytes, count_bytes};
  };
  set("N)t]}aesuRbQ(012.\x81\x85\x86\x87\x88\x89\x8f\x90\x91\x92\x93\x94", 0, 0);
  set("Kqh\x80", 1, 0);
  set("M", 2, 0);
  set("Jrj", 4, 0);
  set("G\x95", 8, 0);
  set("UC\x8a\x8c", 0, 1);
  set("XTB\x8b", 0, 4);
  set("\x8d\x8e\x96", 0, 8);
  return all;
}();

void refuse_over(std::int64_t count, std::int64_t limit, const char* what) {
  if (count > limit) throw Error("its pickle has more than " + std::to_string(limit) + " " + what);
}

void mark_slot(std::string_view argument, std::vector<bool>& recalled) {
  std::size_t slot = 0;
  std::ranges::copy(argument, reinterpret_cast<char*>(&slot));
  // No opcode can have filled a later one.
  if (slot > 2 * max_opcodes) return;
  if (slot >= recalled.size()) recalled.resize(slot + 1);
  recalled[slot] = true;
}

}  // namespace

std::optional<Token> token_at(std::string_view rest) {
  if (const Form& form = forms[static_cast<unsigned char>(rest.front())]; form.is_known) {
    Token token{1U + form.count_bytes, form.fixed_bytes};
    if (form.count_bytes > 0)
      std::ranges::copy(rest.substr(1, form.count_bytes), reinterpret_cast<char*>(&token.argument_bytes));
    return token;
  }
  if (rest.front() != 'c') return std::nullopt;
  // A global is two lines.
  rest = rest.substr(0, max_global_bytes);
  const std::size_t first = rest.find('\n');
  return Token{1, first == std::string_view::npos ? first : rest.find('\n', first + 1)};
}

void require_within_limits(const Read& read, std::int64_t size_bytes, std::vector<bool>* recalled) {
  refuse_over(size_bytes, max_bytes, "bytes");
  // Each opcode takes a byte.
  if (size_bytes <= max_tensors && recalled == nullptr) return;
  std::int64_t opcodes = 0;
  std::int64_t tensors = 0;
  for (std::int64_t start = 0; start < size_bytes;) {
    const std::string window = read(start, std::min(size_bytes - start, window_bytes + std::int64_t{max_global_bytes}));
    std::int64_t at = 0;
    for (const std::int64_t end = std::min(std::ssize(window), window_bytes); at < end; ++opcodes) {
      // Most opcodes have an argument of a fixed size, and this loop may run a hundred million times.
      const char opcode = window[at];
      if (const Form form = forms[static_cast<unsigned char>(opcode)];
          form.is_known && form.count_bytes == 0 && opcode != '.') {
        tensors += opcode == 'Q' ? 1 : 0;
        if (form.fixed_bytes > 0) [[unlikely]] {
          if (recalled != nullptr && (opcode == 'h' || opcode == 'j'))
            mark_slot(std::string_view(window).substr(at + 1, form.fixed_bytes), *recalled);
          at += form.fixed_bytes;
        }
        ++at;
        continue;
      }
      const std::string_view rest(window.begin() + at, window.end());
      const std::optional<Token> token = token_at(rest);
      // Damage is for the reader to describe.
      if (!token || token->argument_bytes > max_bytes || opcode == '.')
        return refuse_over(tensors, max_tensors, "tensors");
      at += static_cast<std::int64_t>(token->head_bytes + token->argument_bytes);
    }
    refuse_over(tensors, max_tensors, "tensors");
    refuse_over(opcodes, max_opcodes, "opcodes");
    start += at;
  }
}

}  // namespace shardwright::pickle
