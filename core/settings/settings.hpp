// A job's settings, checked against the table of options.
#pragma once

#include <filesystem>
#include <shardwright/data.hpp>
#include <string_view>
#include <vector>

#include "settings/options.hpp"

namespace shardwright {

/// `settings` with keys and types checked, and paths made relative to `base`.
Data checked_settings(const Data& settings, const std::filesystem::path& base, const Options& options = {});

/// `settings` with `changes` laid over them. Tables merge, and plugin paths add up.
Data merged_settings(Data settings, const Data& changes);

/// The value under a dotted key, or null.
const Data& setting_at(const Data& settings, std::string_view key);

/// The files and folders that the settings name to be read, and the job file.
std::vector<std::filesystem::path> paths_read(const Data& settings, const Options& options);

/// The job's `threads`, or this process's share of the cores.
std::size_t thread_count(const Data& settings, std::size_t processes);

}  // namespace shardwright
