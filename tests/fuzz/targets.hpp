// One target for each reader. A target may throw Error, and must never crash, hang or throw anything else.
#pragma once

#include <functional>
#include <map>
#include <string>

namespace shardwright::fuzz {

using Target = std::function<void(const std::string& input)>;

/// They work in the current folder, which must be theirs alone.
const std::map<std::string, Target>& targets();

}  // namespace shardwright::fuzz
