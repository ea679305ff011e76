// YAML, read into Data as the Python tools that use these files read it.
#pragma once

#include <filesystem>
#include <shardwright/data.hpp>

namespace shardwright::pipeline {

/// Values know their line. Aliases and `<<` merges are applied, and of two equal keys the last counts.
Data read_yaml_file(const std::filesystem::path& path);

}  // namespace shardwright::pipeline
