// The functions that expressions may call.
#pragma once

#include <optional>
#include <shardwright/data.hpp>
#include <string>

namespace shardwright {

/// Nothing if there is no function of that name and of so many arguments.
std::optional<Data> call_function(const std::string& name, const Data::List& arguments);

/// Whether an absent key, as that argument, counts as empty.
bool takes_absent(const std::string& name, std::size_t argument);

/// Such as "sqrt(x), min(a, b)".
std::string function_forms();

/// An item of a list, or a character of a text. A negative index counts from the end.
Data item_of(const Data& sequence, const Data& index);

}  // namespace shardwright
