// Shell completion, made from the table of commands.
#pragma once

#include <shardwright/data.hpp>
#include <string>

namespace shardwright::cli {

/// The script for bash, zsh or fish.
std::string completion_script(const std::string& shell, const Data& commands);

}  // namespace shardwright::cli
