// Callers of the library get an Error for a failing disk too.
#pragma once

#include <filesystem>
#include <shardwright/error.hpp>

namespace shardwright {

inline Error as_error(const std::filesystem::filesystem_error& problem) {
  return Error("cannot use " + problem.path1().string(), {.cause = problem.code().message()});
}

}  // namespace shardwright
