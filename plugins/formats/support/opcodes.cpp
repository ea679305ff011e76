#include "opcodes.hpp"

#include <algorithm>
#include <bit>

namespace shardwright::opcodes {
namespace {

using pickle::Value;
using Kind = Value::Kind;

constexpr std::size_t max_copied_bytes = 16 << 20;

Code counted(char opcode, std::string_view bytes) {
  return opcode + little_endian(std::ssize(bytes), 4) + std::string(bytes);
}

Code real(std::int64_t bits) {
  return 'G' + little_endian(static_cast<std::int64_t>(__builtin_bswap64(static_cast<std::uint64_t>(bits))), 8);
}

bool copy(const Value& value, int depth, Code& out) {
  if (depth > pickle::max_depth || out.size() + value.text.size() > max_copied_bytes) return false;
  const auto put = [&](const Code& code) { return !(out += code).empty(); };
  const auto below = [&](const Value* part) { return copy(*part, depth + 1, out); };
  const auto items = [&](const Code& open, const Code& close) {
    return put(open) && std::all_of(value.items.begin(), value.items.end(), below) && put(close);
  };
  switch (value.kind) {
    case Kind::none:
      return put("N");
    case Kind::boolean:
      return put(of(Data(value.number != 0)));
    case Kind::integer:
      return put(integer(value.number));
    case Kind::long_integer:
      return put(counted('\x8b', value.text));
    case Kind::real:
      return put(real(value.number));
    case Kind::text:
      return put(text(value.text));
    case Kind::bytes:
      return put(counted('B', value.text));
    case Kind::tuple:
      return items("(", "t");
    case Kind::list:
      return items("](", "e");
    case Kind::set:
      return items("\x8f(", "\x90");
    case Kind::frozen_set:
      return items("(", "\x91");
    case Kind::dict:
      return items("}(", "u");
    case Kind::global:
      return put('c' + std::string(value.text) + '\n');
    case Kind::object:
      return below(value.callee) && below(value.arguments) && put(value.is_new ? "\x81" : "R") &&
             (value.items.empty() || items("(", value.is_sequence ? "e" : "u")) &&
             (value.state == nullptr || (below(value.state) && put("b")));
    case Kind::persistent:
      break;
  }
  return false;
}

}  // namespace

std::string little_endian(std::int64_t number, std::size_t width) {
  return {reinterpret_cast<const char*>(&number), width};
}

Code integer(std::int64_t number) {
  return number == static_cast<std::int32_t>(number) ? 'J' + little_endian(number, 4)
                                                     : "\x8a\x08" + little_endian(number, 8);
}

Code text(std::string_view utf8) { return counted('X', utf8); }
Code tuple(const Code& items) { return '(' + items + 't'; }
Code list(const Code& items) { return "](" + items + 'e'; }
Code dict(const Code& items) { return "}(" + items + 'u'; }

Code sizes(const Shape& shape) {
  Code items;
  for (const std::int64_t size : shape) items += integer(size);
  return tuple(items);
}

Code global(std::string_view module, std::string_view name) {
  return 'c' + std::string(module) + '\n' + std::string(name) + '\n';
}

Code call(const Code& function, const Code& arguments) { return function + tuple(arguments) + 'R'; }
Code instance(const Code& type, const Code& state) { return type + ")\x81" + (state.empty() ? "" : state + 'b'); }

Code of(const Data& data) {
  if (data.is_null()) return "N";
  if (data.is_bool()) return data.as_bool() ? "\x88" : "\x89";
  if (data.is_int()) return integer(data.as_int());
  if (data.is_number()) return real(std::bit_cast<std::int64_t>(data.as_real()));
  if (data.is_text()) return text(data.as_text());
  Code items;
  if (data.is_list()) {
    for (const Data& item : data.as_list()) items += of(item);
    return list(items);
  }
  for (const auto& [key, value] : data.as_table()) items += text(key) + of(value);
  return dict(items);
}

std::optional<Code> of(const Value& value) {
  Code code;
  return copy(value, 0, code) ? std::optional(std::move(code)) : std::nullopt;
}

std::string document(const Code& value) { return "\x80\x02" + value + '.'; }

}  // namespace shardwright::opcodes
