// A job's settings, checked against the table of options.
#pragma once

#include <filesystem>
#include <shardwright/data.hpp>
#include <string_view>
#include <vector>

namespace shardwright {

/// `settings` with keys and types checked, and paths made relative to `base`.
Data checked_settings(const Data& settings, const std::filesystem::path& base);

/// `settings` with `changes` laid over them. Tables merge, and plugin paths add up.
Data merged_settings(Data settings, const Data& changes);

/// Throws if any of the job's `keys` is set, since `mode` would pass over it.
void refuse_settings(const Data& settings, const std::vector<std::string_view>& keys, std::string_view mode);

/// The job's `threads`, or this process's share of the cores.
std::size_t thread_count(const Data& settings, std::size_t processes);

}  // namespace shardwright
