// Changing a state dict's config, key by key and on the record.
#pragma once

#include <shardwright/state_dict.hpp>

namespace shardwright::huggingface {

/// The values of a config that are no tables, by dotted path.
Data::Table leaves_of(const Data& config);

/// What follows the last dot.
std::string_view last_key(std::string_view path);

/// Replaces the config, and lists each key that differs from the old one's.
void replace_config(StateDict& state, const Data& config, const std::string& why);

/// The config with the user's values, which are keyed by dotted path. A bare key that only a nested table has, such as
/// `rope_theta`, means that one: at the top it would be ignored.
Data overridden(Data config, const Data& overrides);

/// The user's value for a key at any depth; null if there is none.
const Data& override_of(const Data& overrides, std::string_view key);

/// The config with `to` wherever a key that ends in `key` had the value `from`, and at the top if it had it nowhere.
Data with_key(const Data& config, const std::string& key, const Data& from, const Data& to);

}  // namespace shardwright::huggingface
