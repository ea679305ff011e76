// The small language in which description files compute values (docs/families.md).
#pragma once

#include <functional>
#include <shardwright/data.hpp>
#include <string>

namespace shardwright {

/// Returns a name's value. For one that it does not know it returns null if `optional`, and otherwise throws.
using Lookup = std::function<Data(const std::string& name, bool optional)>;

/// The value of a text such as "head_dim ?? hidden / heads". Errors point at the text's origin.
SHARDWRIGHT_API Data evaluate_text(const Data& text, const Lookup& lookup);

}  // namespace shardwright
