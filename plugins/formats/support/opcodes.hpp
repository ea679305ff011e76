// Writing pickles. Each function returns the opcodes that leave one value on the stack, so calls nest as values do.
#pragma once

#include <optional>

#include "pickle.hpp"

namespace shardwright::opcodes {

using Code = std::string;

/// The `width` lowest bytes of a number, least significant first.
std::string little_endian(std::int64_t number, std::size_t width);

Code integer(std::int64_t number);
Code text(std::string_view utf8);
/// `items` are several values' opcodes, end to end; in a dict, keys and values take turns.
Code tuple(const Code& items);
Code list(const Code& items);
Code dict(const Code& items);
Code sizes(const Shape& shape);
Code global(std::string_view module, std::string_view name);
Code call(const Code& function, const Code& arguments);
/// An object of a class, with a state if that is not empty.
Code instance(const Code& type, const Code& state);

Code of(const Data& data);
/// A value that was read. Nothing if it refers to a tensor's storage or to itself, or is very large.
std::optional<Code> of(const pickle::Value& value);

/// A whole pickle, of the protocol that torch.save uses.
std::string document(const Code& value);

}  // namespace shardwright::opcodes
